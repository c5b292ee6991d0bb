/* Finds deadlocked calls: each waits for a slot whose holder waits for another of them. Pure.
 *
 * A pool is the set of slots that a job can run in. A running job is stuck if one of its calls is,
 * and a waiting job is stuck if stuck jobs fill its pool. A job that only waits behind a deadlock
 * is not part of it, since failing that job would free nothing. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define DEADLOCK_NONE SIZE_MAX

struct deadlock_pool {
    uint64_t slots; /* UINT64_MAX if more replicas may start. */
    uint64_t count; /* Scratch. */
};

struct deadlock_job {
    size_t pool;   /* DEADLOCK_NONE if its slot will not be reused. */
    size_t parent; /* The running job that made this call, or DEADLOCK_NONE. */
    bool is_running;

    bool is_deadlocked;   /* The result. */
    bool has_stuck_child; /* Scratch. */
};

/* Sets each `is_deadlocked`. Linear in the jobs, times the length of the longest chain of waits. */
void deadlock_mark(struct deadlock_job *jobs, size_t job_count, struct deadlock_pool *pools,
                   size_t pool_count);
