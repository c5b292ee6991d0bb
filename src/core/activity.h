/* Whether a replica that has no request is at work: in a task of its framework, in its threads or
 * child processes, or with kernels on its GPUs.
 *
 * It is measured only while the replica is about to leave, and after it has been found at work. The
 * result is the plan's `has_background_work`. Zeroed means "not being measured". */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct replica;

struct activity {
    uint64_t watched_ns;  /* Since when it has been measured with no request, or 0. */
    uint64_t seen_ns;     /* When it was last seen at work. */
    unsigned quiet_count; /* Of windows, since then. */

    uint64_t began_ns; /* Of the window that is being measured, */
    uint64_t cpu_ns;   /* and the figures then. */
    double gpu_load;   /* Negative if it is not known. */
    uint64_t sample;   /* The one that will end it, or 0. */
};

/* Call it again and again for a replica that is closed to requests. Returns whether it has been
 * seen to be quiet, which takes two windows at least. One that stays at work becomes
 * `has_background_work`.
 */
bool activity_is_idle(struct replica *replica, uint64_t window_ns, uint64_t now_ns);

/* It is known by other means to have work unfinished. */
void activity_on_work(struct replica *replica, uint64_t now_ns);

/* Call it before each plan, to notice when the work ends. */
void activity_follow(struct replica *replica, uint64_t now_ns);
