#include "server/gpu/gpus.h"

#include "base/alloc.h"
#include "base/log.h"
#include "server/gpu/driver_helper.h"
#include "server/gpu/tenants.h"

#include <stdio.h>
#include <stdlib.h>

#define SAMPLE_EVERY_NS SECONDS(1)
#define SAMPLE_EAGERLY_NS MS(20) /* While an operation waits for the figures to change. */
#define SAMPLE_TIMEOUT_NS SECONDS(5)

/* ---- Samples ---- */

static uint64_t read_number(json_t *value, uint64_t limit)
{
    json_int_t number = json_integer_value(value);
    return number > 0 ? units_min((uint64_t)number, limit) : 0;
}

static void read_figures(struct gpu *gpu, json_t *report, bool follows_gap)
{
    json_t *rows = json_object_get(report, "processes"), *row;
    struct ledger_process *processes = alloc_zeroed(json_array_size(rows) + 1, sizeof *processes);
    size_t index;

    json_array_foreach (rows, index, row)
        processes[index] = (struct ledger_process){
            .pid = (pid_t)read_number(json_array_get(row, DRIVER_ROW_PID), INT32_MAX),
            .group = (pid_t)read_number(json_array_get(row, DRIVER_ROW_GROUP), INT32_MAX),
            .bytes = read_number(json_array_get(row, DRIVER_ROW_BYTES), gpu->total_bytes),
        };
    gpu->free_bytes = read_number(json_object_get(report, "free"), gpu->total_bytes);
    ledger_update(&gpu->ledger, &(struct ledger_sample){gpu->total_bytes - gpu->free_bytes,
                                                        processes, index, follows_gap});
    free(processes);
}

static void read_sample(struct gpu *gpu, json_t *report, bool follows_gap)
{
    const char *fault = json_string_value(json_object_get(report, "fault"));

    if (fault && !gpu->fault)
        log_warning("GPU %u gets no new replica until it answers again: %s", gpu->number, fault);
    if (fault)
        gpu->free_bytes = 0;
    else
        read_figures(gpu, report, follows_gap);
    alloc_replace(&gpu->fault, fault ? alloc_string(fault) : NULL);
    gpu->is_lost = json_is_true(json_object_get(report, "is_lost"));
    gpu_load_read(&gpu->load, report, uv_hrtime());
}

static bool has_operation(const struct gpus *gpus)
{
    LIST_EACH (tenant, &gpus->tenants, struct gpu_tenant, link)
        if (tenant->step != GPU_IDLE)
            return true;
    return false;
}

/* A fresh helper may have handles that work, unless the GPU is lost. Starting one takes long, so it
 * is tried ever more rarely, and not while an operation needs samples. */
static void replace_sampler_if_due(struct gpus *gpus)
{
    uint64_t now_ns = gpus->sampled_ns;
    bool has_fault = false;

    for (unsigned i = 0; i < gpus->count; i++)
        has_fault |= gpus->devices[i].fault && !gpus->devices[i].is_lost;
    if (!has_fault || !gpus->faulty_since_ns) {
        gpus->faulty_since_ns = gpus->replaced_ns = has_fault ? now_ns : 0;
    } else if (now_ns - gpus->replaced_ns >
                   gpus->replaced_ns - gpus->faulty_since_ns + SAMPLE_EVERY_NS &&
               !has_operation(gpus)) {
        gpus->replaced_ns = now_ns;
        driver_dismiss(&gpus->sampler);
    }
}

static void conclude_look(struct gpus *gpus, const char *absence)
{
    gpus->is_known = true;
    if (!absence)
        return;
    while (gpus->count)
        ledger_fini(&gpus->devices[--gpus->count].ledger);
    gpus->absence = alloc_string(absence);
    gpus->can_park = false;
    driver_dismiss(&gpus->sampler);
}

static void on_sampled(void *context, json_t *answer, const char *error)
{
    struct gpus *gpus = context;
    json_t *reports = json_object_get(answer, "gpus");
    bool is_first = !gpus->is_known;

    if (!error && json_array_size(reports) != gpus->count)
        error = "the driver helper's answer makes no sense";
    gpus->samples_ended++;
    gpus->sampled_ns = uv_hrtime();
    if (error) {
        if (!is_first && !gpus->is_failing)
            log_warning("cannot measure the GPUs, and will keep trying: %s", error);
        backoff_record(&gpus->backoff, BACKOFF_FAILED_TO_START, gpus->sampled_ns);
        driver_dismiss(&gpus->sampler);
    } else {
        for (unsigned i = 0; i < gpus->count; i++)
            read_sample(&gpus->devices[i], json_array_get(reports, i), gpus->follows_gap);
        replace_sampler_if_due(gpus);
        gpus->follows_gap = false;
        gpus->backoff = (struct backoff){0};
    }
    gpus->is_failing = error;
    if (is_first)
        conclude_look(gpus, error);
    tenants_proceed(gpus);

    /* If a later one has been asked for, the caller would take this for it. */
    if (!is_first && !gpus->is_closed && gpus->samples_ended >= gpus->sample_promised &&
        gpus->on_sample)
        gpus->on_sample(gpus);
}

static void begin_sample(struct gpus *gpus)
{
    json_t *uuids = json_array();

    for (unsigned i = 0; i < gpus->count; i++)
        json_array_append_new(uuids, json_string(gpus->devices[i].uuid));
    gpus->samples_begun++;
    driver_call(&gpus->sampler, json_pack("{ss so}", "op", "sample", "uuids", uuids),
                SAMPLE_TIMEOUT_NS, on_sampled, gpus);
}

static void on_looked(void *context, json_t *answer, const char *error)
{
    struct gpus *gpus = context;
    json_t *found = json_object_get(answer, "gpus");
    const char *left_out = json_string_value(json_object_get(answer, "left_out"));

    while (!error && gpus->count < units_min(json_array_size(found), PLAN_GPUS_MAX)) {
        struct gpu *gpu = &gpus->devices[gpus->count];
        const char *uuid, *name;
        json_int_t total;
        int number, is_exclusive;

        if (json_unpack(json_array_get(found, gpus->count), "{si ss ss sI sb}", "number", &number,
                        "uuid", &uuid, "name", &name, "total", &total, "exclusive", &is_exclusive))
            break;
        *gpu = (struct gpu){.number = (unsigned)number,
                            .total_bytes = (uint64_t)total,
                            .is_exclusive = is_exclusive};
        snprintf(gpu->uuid, sizeof gpu->uuid, "%s", uuid);
        snprintf(gpu->name, sizeof gpu->name, "%s", name);
        ledger_init(&gpu->ledger);
        gpus->count++;
    }
    gpus->can_park = json_is_true(json_object_get(answer, "can_park"));
    if (gpus->count && left_out)
        log_warning("%s, so it is not used", left_out);
    if (gpus->count)
        begin_sample(gpus);
    else
        conclude_look(gpus, error ? error : "the driver helper's answer makes no sense");
    gpus_schedule(gpus);
}

/* ---- The clock ---- */

static void on_timer(uv_timer_t *timer)
{
    struct gpus *gpus = CONTAINER_OF(timer, struct gpus, timer);

    if (gpus->count) {
        tenants_proceed(gpus);
        return;
    }
    /* With no GPU, a sample is nothing more than this. */
    gpus->samples_ended = gpus->samples_begun = gpus->samples_wanted;
    if (gpus->on_sample)
        gpus->on_sample(gpus);
}

void gpus_schedule(struct gpus *gpus)
{
    uint64_t now_ns = uv_hrtime(), sample_ns = NEVER, due_ns = NEVER;

    if (!gpus->is_known || gpus->is_closed)
        return;
    if (gpus->is_watched)
        sample_ns = gpus->sampled_ns + SAMPLE_EVERY_NS;
    LIST_EACH (tenant, &gpus->tenants, struct gpu_tenant, link) {
        uint64_t every_ns = tenant->deadline_ns == NEVER ? SAMPLE_EVERY_NS : SAMPLE_EAGERLY_NS;
        sample_ns = units_min(sample_ns, gpus->sampled_ns + every_ns);
        due_ns = units_min(due_ns, tenant->deadline_ns);
    }
    if (gpus->samples_wanted > gpus->samples_begun)
        sample_ns = now_ns;
    if (gpus->samples_begun == gpus->samples_ended) {
        sample_ns = units_max(sample_ns, gpus->backoff.not_before_ns);
        if (gpus->count && sample_ns <= now_ns)
            begin_sample(gpus);
        else
            due_ns = units_min(due_ns, sample_ns);
    }
    if (due_ns == NEVER)
        uv_timer_stop(&gpus->timer);
    else
        uv_timer_start(&gpus->timer, on_timer, units_ms_until(due_ns, now_ns), 0);
}

/* ---- The whole ---- */

void gpus_sample(struct gpus *gpus)
{
    /* The first sample belongs to the look, and is not announced. */
    gpus->sample_promised = gpus->samples_wanted = units_max(gpus->samples_begun, 1) + 1;
    gpus_schedule(gpus);
}

void gpus_watch(struct gpus *gpus)
{
    gpus->is_watched = gpus->count > 0;
    gpus_schedule(gpus);
}

char *gpus_name_devices(const struct gpus *gpus, uint64_t gpu_mask)
{
    char *names = alloc_string("");

    for (unsigned i = 0; i < gpus->count; i++)
        if (gpu_mask >> i & 1)
            alloc_replace(&names,
                          alloc_format("%s%s%s", names, *names ? "," : "", gpus->devices[i].uuid));
    return names;
}

void gpus_init(struct gpus *gpus, struct processes *processes)
{
    *gpus = (struct gpus){.can_park = true};
    list_init(&gpus->tenants);
    uv_timer_init(processes->channel.poll.loop, &gpus->timer);
    driver_init(&gpus->sampler, processes, DRIVER_SAMPLER);
    driver_init(&gpus->parker, processes, DRIVER_PARKER);
    driver_call(&gpus->sampler, json_pack("{ss}", "op", "look"), DRIVER_START_NS, on_looked, gpus);
}

void gpus_fini(struct gpus *gpus)
{
    gpus->is_closed = true;
    tenants_forget_all(gpus);
    for (unsigned i = 0; i < gpus->count; i++) {
        ledger_fini(&gpus->devices[i].ledger);
        gpu_load_fini(&gpus->devices[i].load);
        free(gpus->devices[i].fault);
    }
    driver_fini(&gpus->sampler);
    driver_fini(&gpus->parker);
    uv_close((uv_handle_t *)&gpus->timer, NULL);
    alloc_replace(&gpus->absence, NULL);
}
