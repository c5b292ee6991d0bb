#include "policy/queue/deadlock.h"

struct scene {
    struct deadlock_job *jobs, *jobs_end;
    struct deadlock_pool *pools, *pools_end;
};

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares `job`. */
#define JOBS_EACH(job, scene)                                                                      \
    for (struct deadlock_job *job = (scene).jobs; job < (scene).jobs_end; job++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* In each pool, counts the suspects that are running, or those that are waiting. */
static void tally(struct scene scene, bool is_running)
{
    for (struct deadlock_pool *pool = scene.pools; pool < scene.pools_end; pool++)
        pool->count = 0;
    JOBS_EACH (job, scene)
        if (job->is_deadlocked && job->is_running == is_running && job->pool != DEADLOCK_NONE)
            scene.pools[job->pool].count++;
}

/* Each of these two returns whether it has cleared any. */
static bool clear_those_that_can_move(struct scene scene)
{
    bool has_cleared = false;

    tally(scene, true);
    JOBS_EACH (job, scene)
        job->has_child_inside = false;
    JOBS_EACH (job, scene)
        if (job->is_deadlocked && job->parent != DEADLOCK_NONE)
            scene.jobs[job->parent].has_child_inside = true;
    JOBS_EACH (job, scene) {
        bool is_stuck = job->is_running
                            ? job->has_child_inside
                            : scene.pools[job->pool].count >= scene.pools[job->pool].slots;
        has_cleared |= job->is_deadlocked && !is_stuck;
        job->is_deadlocked &= is_stuck;
    }
    return has_cleared;
}

static bool clear_those_that_hold_up_no_circle(struct scene scene)
{
    bool has_cleared = false;

    tally(scene, false);
    JOBS_EACH (job, scene) {
        bool is_awaited =
            (job->parent != DEADLOCK_NONE && scene.jobs[job->parent].is_deadlocked) ||
            (job->is_running && job->pool != DEADLOCK_NONE && scene.pools[job->pool].count);
        has_cleared |= job->is_deadlocked && !is_awaited;
        job->is_deadlocked &= is_awaited;
    }
    return has_cleared;
}

void deadlock_mark(struct deadlock_job *jobs, size_t job_count, struct deadlock_pool *pools,
                   size_t pool_count)
{
    struct scene scene = {jobs, jobs + job_count, pools, pools + pool_count};

    JOBS_EACH (job, scene)
        job->is_deadlocked = true;
    while (clear_those_that_can_move(scene))
        continue;
    while (clear_those_that_hold_up_no_circle(scene))
        continue;
}
