/* Runs a trace on a simulated machine, and sums up how it went. Pure. */
#pragma once

#include "sim/sim.h"
#include "sim/trace.h"

struct replay_setup {
    unsigned gpus;
    uint64_t gpu_bytes;         /* Of each. */
    uint64_t host_budget_bytes; /* Or 0 for no limit. */
    bool can_park;
    struct sim_model model; /* Of every deployment. It has a share and bytes of a GPU. */

    /* May be NULL. The time is since the server started. */
    void (*on_event)(void *context, uint64_t time_ns, const char *words);
    void *context;
};

struct replay_totals {
    uint64_t requests, refused;
    uint64_t p50_ns, p99_ns, max_ns; /* Of waits, from arrival to a replica or to a refusal. */
    uint64_t starts, wakes;
    uint64_t swaps; /* Replicas that were parked or stopped to make room for another. */
};

struct replay_result {
    struct replay_totals all;
    struct replay_totals *deployments; /* As the trace numbers them. */
    unsigned peak_gpus;                /* With a replica seated on them. */
    double mean_gpus;
    uint64_t peak_host_bytes;
    bool was_full; /* At some time, no GPU had a seat for one more replica. */
};

/* The trace must be finished. It begins once the replicas that a server starts with have loaded.
 * Returns NULL, or why no server would start like this, for the caller to free. */
char *replay_run(const struct trace *trace, const struct replay_setup *setup,
                 struct replay_result *result);

void replay_result_fini(struct replay_result *result);
