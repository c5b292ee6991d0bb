#include "sim/trace.h"

#include "base/alloc.h"
#include "base/units.h"
#include "sim/random.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

void trace_fini(struct trace *trace)
{
    for (uint32_t i = 0; i < trace->name_count; i++)
        free(trace->names[i]);
    free(trace->requests);
}

static int append(struct trace *trace, struct trace_request request)
{
    if (trace->count == TRACE_REQUESTS_MAX)
        return -E2BIG;
    if (trace->count == trace->capacity) {
        trace->capacity = 2 * trace->capacity + 1024;
        trace->requests = alloc_resize(trace->requests, trace->capacity * sizeof request);
    }
    trace->requests[trace->count++] = request;
    return 0;
}

int trace_add(struct trace *trace, const char *name, uint64_t arrived_ns, uint64_t run_ns)
{
    uint32_t index = 0;

    while (index < trace->name_count && strcmp(trace->names[index], name) != 0)
        index++;
    if (index == TRACE_DEPLOYMENTS_MAX)
        return -ENOSPC;
    if (index == trace->name_count)
        trace->names[trace->name_count++] = alloc_string(name);
    return append(trace, (struct trace_request){arrived_ns, run_ns, index});
}

static int add_app(struct trace *trace, const struct trace_bursts *bursts, struct random random)
{
    uint32_t index = trace->name_count++;
    trace->names[index] = alloc_format("app%u", index + 1);

    for (double end_s = 0; end_s < bursts->duration_s;) {
        double at_s = end_s + random_exponential(&random, bursts->mean_quiet_s);
        end_s = fmin(at_s + random_exponential(&random, bursts->mean_burst_s), bursts->duration_s);
        while ((at_s += random_exponential(&random, 1 / bursts->rate)) < end_s)
            if (append(trace, (struct trace_request){units_ns(at_s), bursts->run_ns, index}))
                return -E2BIG;
    }
    return 0;
}

/* Each app has its own random stream, so that more apps or more hours only add to a trace. */
int trace_add_bursts(struct trace *trace, const struct trace_bursts *bursts)
{
    struct random seeds = {bursts->seed};
    int error = 0;

    for (uint32_t i = 0; i < bursts->apps && !error; i++)
        error = add_app(trace, bursts, (struct random){random_next(&seeds)});
    return error;
}

/* qsort() is not stable, so the other fields break ties. */
static int by_arrival(const void *left, const void *right)
{
    const struct trace_request *a = left, *b = right;

    if (a->arrived_ns != b->arrived_ns)
        return units_compare(&a->arrived_ns, &b->arrived_ns);
    if (a->deployment != b->deployment)
        return a->deployment < b->deployment ? -1 : 1;
    return units_compare(&a->run_ns, &b->run_ns);
}

void trace_finish(struct trace *trace)
{
    struct trace_request *first = trace->requests, *end = first + trace->count;
    struct {
        double count, sum_ns;
    } ran[TRACE_DEPLOYMENTS_MAX] = {0};

    qsort(first, trace->count, sizeof *first, by_arrival);
    uint64_t origin_ns = first->arrived_ns;
    for (struct trace_request *request = first; request < end; request++) {
        request->arrived_ns -= origin_ns;
        ran[request->deployment].count += request->run_ns > 0;
        ran[request->deployment].sum_ns += (double)request->run_ns;
    }
    for (struct trace_request *request = first; request < end; request++) {
        uint32_t index = request->deployment;
        if (!request->run_ns)
            request->run_ns = (uint64_t)(ran[index].sum_ns / fmax(ran[index].count, 1));
    }
}
