/* Many apps of one replica each on a few GPUs, and what their requests wait under a scheduler.
 *
 * Each app has a random stream of its own, so every scheduler meets the same requests. */
#pragma once

#include "sim/sim.h"

enum { WORKLOAD_APPS_MAX = 40 };

enum workload_traffic {
    TRAFFIC_STEADY,  /* A Poisson process. */
    TRAFFIC_BURSTS,  /* The same in bursts of about a minute, a fifth of the time. */
    TRAFFIC_CLIENTS, /* One client for each app, which pauses after each answer. */
};

struct workload {
    uint64_t seed;
    unsigned apps, gpus, seats_each;
    unsigned parked_max; /* How many replicas the host has the memory to park. */
    double load_s, park_s;
    enum workload_traffic traffic;
    bool has_varied_runs; /* Run times are exponential, and not constant. */
    double warm_up_s;     /* Requests that come before this are not counted. */
    double duration_s;
    struct workload_app {
        double run_s, pause_s; /* Mean times: of a request, and between two. */
    } each[WORKLOAD_APPS_MAX];
};

struct workload workload_from_seed(uint64_t seed);

/* `schedule` is the sim's hook, or NULL for the planner, whose events are printed if EVENTS is set
 * in the environment. */
double workload_p90_s(const struct workload *workload, void (*schedule)(struct sim *));

/* Describes the workload in one line, for the caller to free. */
char *workload_describe(const struct workload *workload);
