/* Detects background work in a replica that has no request: a task of its framework, CPU use in its
 * process tree, or kernels on its GPUs.
 *
 * A replica is measured, in short windows, only while it is CLOSING and after work has been found.
 * The result is the plan's `has_background_work`. Zeroed means "not being measured". */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct replica;

struct activity {
    uint64_t watched_ns;  /* Since when it has been measured with no request, or 0. */
    uint64_t seen_ns;     /* When it was last seen working. */
    unsigned quiet_count; /* Idle windows since then. */

    struct activity_window {
        uint64_t began_ns, cpu_ns; /* The time, and the CPU time, at its start. */
        double gpu_load;           /* The load at its start; negative if that is not known. */
        uint64_t sample;           /* The number of the GPU sample that will end it, or 0. */
    } window;
};

/* Polls a CLOSING replica, and returns whether it has been idle for two windows at least. */
bool activity_is_idle(struct replica *replica, uint64_t window_ns, uint64_t now_ns);

/* Records that the replica has background work, and tells the planner. */
void activity_on_work(struct replica *replica, uint64_t now_ns);

/* Notices when background work ends. Call it before each plan. */
void activity_follow(struct replica *replica, uint64_t now_ns);
