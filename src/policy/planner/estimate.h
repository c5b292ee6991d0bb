/* What one more replica of a deployment would take, on the host and on a GPU. Pure.
 *
 * On the host that is what the newest replica had once it had loaded, and the most that any has
 * lately grown beyond its own loaded size, leaks aside. On a GPU it is the most that any has lately
 * had. Both fall again; see peak.h. Estimates decide what is started, and never what is stopped. */
#pragma once

#include "policy/planner/peak.h"

struct plan_deployment;

struct estimate {
    uint64_t loaded_bytes, loaded_ns; /* Of the newest replica, and when that was first seen. */
    struct peak growth, gpu;
    uint64_t kept_bytes;      /* Growth that outlasted requests, when a replica last showed any. */
    uint64_t held_gpu_bytes;  /* What the last replicas had. */
    bool has_fallen;          /* And no request has ended since, */
    uint64_t fallen_requests; /* when this many had. */
};

struct estimate_facts {
    uint64_t requests;  /* That have ended, ever. */
    uint64_t gpu_bytes; /* The most that a replica has now; 0 if none is measured. */
};

/* Sets its `host_bytes`, `gpu_bytes` and `is_warm`. Call it before each plan. Linear. */
void estimate_update(struct plan_deployment *deployment, struct estimate_facts facts,
                     uint64_t now_ns);
