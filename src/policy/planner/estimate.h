/* How much memory one more replica of a deployment would take. Pure.
 *
 * On the host, that is the newest replica's size after loading, plus the most that any replica has
 * lately grown, leaks aside. On a GPU, it is the most that any replica has lately used. Both peaks
 * decay; see peak.h. Estimates decide what is started, and never what is stopped. */
#pragma once

#include "policy/planner/peak.h"

struct plan_deployment;

struct estimate {
    uint64_t loaded_bytes, loaded_ns; /* The newest replica's loaded size, and when it was seen. */
    struct peak growth, gpu;
    uint64_t kept_bytes;      /* The last measured growth that outlasted requests. */
    uint64_t held_gpu_bytes;  /* The last measured GPU memory of a replica. */
    bool has_fallen;          /* The host estimate has fallen, and no request has ended since. */
    uint64_t fallen_requests; /* The count of ended requests when it fell. */
};

struct estimate_facts {
    uint64_t requests;  /* How many have ever ended. */
    uint64_t gpu_bytes; /* The most that a replica has now; 0 if none is measured. */
};

/* Sets the deployment's `host_bytes`, `gpu_bytes` and `is_warm`, before each run. Linear. */
void estimate_update(struct plan_deployment *deployment, struct estimate_facts facts,
                     uint64_t now_ns);
