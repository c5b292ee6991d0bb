/* Replays a trace on a simulated machine, and sums up the waits, swaps and peaks. Pure. */
#pragma once

#include "sim/sim.h"
#include "sim/trace.h"

struct replay_setup {
    unsigned gpus;
    uint64_t gpu_bytes;         /* The memory of each GPU. */
    uint64_t host_budget_bytes; /* Or 0 for no limit. */
    bool can_park;
    struct sim_model model; /* The model of every deployment. It must use a GPU. */

    /* Receives each action in words, with the time since the server started. May be NULL. */
    void (*on_event)(void *context, uint64_t time_ns, const char *words);
    void *context;
};

struct replay_totals {
    uint64_t requests, refused;
    uint64_t p50_ns, p99_ns, max_ns; /* Waits, from arrival to a claim or a refusal. */
    uint64_t starts, wakes;
    uint64_t swaps; /* Replicas that were parked or stopped to make room for another. */
};

struct replay_result {
    struct replay_totals all;
    struct replay_totals *deployments; /* Indexed as in the trace. */
    unsigned peak_gpus;                /* The most GPUs that held a replica at once. */
    double mean_gpus;
    uint64_t peak_host_bytes;
    bool was_full; /* At some time, no GPU had a seat for one more replica. */
};

/* Replays a finished trace, from when the initial replicas have loaded. Returns NULL, or the reason
 * why a server would refuse to start like this, for the caller to free. */
char *replay_run(const struct trace *trace, const struct replay_setup *setup,
                 struct replay_result *result);

void replay_result_fini(struct replay_result *result);
