/* Whether a replica that has no request is at work: in a task of its framework, in its threads or
 * child processes, or with kernels on its GPUs.
 *
 * It is measured only while the replica is about to leave, and after it has been found at work.
 * Zeroed means "not being measured". */
#pragma once

#include <stdint.h>

struct replica;

struct activity {
    uint64_t began_ns; /* Of the window that is being measured, or 0. */
    uint64_t cpu_ns;   /* Its processes' CPU time then. */
    uint64_t seen_ns;  /* When it was last found at work. */
};

enum activity_verdict { ACTIVITY_UNKNOWN, ACTIVITY_QUIET, ACTIVITY_AT_WORK };

/* Ends the window if it has lasted `window_ns` with no request, and begins the next. */
enum activity_verdict activity_look(struct replica *replica, uint64_t window_ns, uint64_t now_ns);

/* Before each plan: keeps `is_working` up to date, for a replica that has been found at work. */
void activity_follow(struct replica *replica, uint64_t now_ns);
