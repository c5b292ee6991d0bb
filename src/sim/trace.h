/* A list of requests: when each arrived, where, and how long it ran. Pure. Zeroed means empty. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { TRACE_REQUESTS_MAX = 10000000, TRACE_DEPLOYMENTS_MAX = 1000 };

struct trace_request {
    uint64_t arrived_ns;
    uint64_t run_ns; /* 0 if it never ran. */
    uint32_t deployment;
};

struct trace {
    struct trace_request *requests;
    size_t count, capacity;
    char *names[TRACE_DEPLOYMENTS_MAX];
    uint32_t name_count;
};

/* A synthetic workload. Each app alternates between quiet periods and bursts, independently. Both
 * have exponential lengths, and arrivals within a burst are a Poisson process. */
struct trace_bursts {
    uint64_t seed;
    uint32_t apps; /* At most TRACE_DEPLOYMENTS_MAX. */
    double duration_s, mean_burst_s, mean_quiet_s;
    double rate; /* Requests a second, in a burst. */
    uint64_t run_ns;
};

void trace_fini(struct trace *trace);

/* Adds a request, in any order. Returns 0, -E2BIG at TRACE_REQUESTS_MAX or -ENOSPC at
 * TRACE_DEPLOYMENTS_MAX. Linear in the number of deployments. */
int trace_add(struct trace *trace, const char *name, uint64_t arrived_ns, uint64_t run_ns);

/* Adds the synthetic requests that a seed gives. Returns 0 or -E2BIG. */
int trace_add_bursts(struct trace *trace, const struct trace_bursts *bursts);

/* Prepares a non-empty trace for replay: sorts it, and makes it begin at 0. A request that never
 * ran was demand all the same, so it gets its deployment's mean run time. */
void trace_finish(struct trace *trace);
