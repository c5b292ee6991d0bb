/* Finds calls that wait in a circle: each for a slot whose holder is waiting for another. Pure.
 *
 * A pool is the slots that a job can have. A running job is stuck if a call that it made is, and a
 * waiting one if stuck jobs hold all of its pool. A call that is only stuck behind a circle is not
 * in it, and to fail that one would free nothing. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define DEADLOCK_NONE SIZE_MAX

struct deadlock_pool {
    uint64_t slots; /* UINT64_MAX if more may come. */
    uint64_t count; /* Scratch. */
};

struct deadlock_job {
    size_t pool;   /* DEADLOCK_NONE if its slot will go with it. */
    size_t parent; /* The running job that made this call, or DEADLOCK_NONE. */
    bool is_running;

    bool is_deadlocked;    /* The answer. */
    bool has_child_inside; /* Scratch. */
};

/* Linear in the number of jobs, times the length of the longest chain of waits. */
void deadlock_mark(struct deadlock_job *jobs, size_t job_count, struct deadlock_pool *pools,
                   size_t pool_count);
