#include "policy/queue/deadlock.h"

struct graph {
    struct deadlock_job *jobs, *jobs_end;
    struct deadlock_pool *pools, *pools_end;
};

/* Sets each pool's `count` to its possibly deadlocked jobs whose state matches `is_running`. */
static void count_suspects(struct graph graph, bool is_running)
{
    for (struct deadlock_pool *pool = graph.pools; pool < graph.pools_end; pool++)
        pool->count = 0;
    for (struct deadlock_job *job = graph.jobs; job < graph.jobs_end; job++)
        if (job->is_deadlocked && job->is_running == is_running && job->pool != DEADLOCK_NONE)
            graph.pools[job->pool].count++;
}

/* Clears the jobs that can make progress. Returns whether there were any. */
static bool clear_unstuck(struct graph graph)
{
    bool has_cleared = false;

    count_suspects(graph, true);
    for (struct deadlock_job *job = graph.jobs; job < graph.jobs_end; job++)
        job->has_stuck_child = false;
    for (struct deadlock_job *job = graph.jobs; job < graph.jobs_end; job++)
        if (job->is_deadlocked && job->parent != DEADLOCK_NONE)
            graph.jobs[job->parent].has_stuck_child = true;
    for (struct deadlock_job *job = graph.jobs; job < graph.jobs_end; job++) {
        bool is_stuck = job->is_running
                            ? job->has_stuck_child
                            : graph.pools[job->pool].count >= graph.pools[job->pool].slots;
        has_cleared |= job->is_deadlocked && !is_stuck;
        job->is_deadlocked &= is_stuck;
    }
    return has_cleared;
}

/* Clears the stuck jobs that no other stuck job waits for. Returns whether there were any. */
static bool clear_bystanders(struct graph graph)
{
    bool has_cleared = false;

    count_suspects(graph, false);
    for (struct deadlock_job *job = graph.jobs; job < graph.jobs_end; job++) {
        bool is_awaited =
            (job->parent != DEADLOCK_NONE && graph.jobs[job->parent].is_deadlocked) ||
            (job->is_running && job->pool != DEADLOCK_NONE && graph.pools[job->pool].count);
        has_cleared |= job->is_deadlocked && !is_awaited;
        job->is_deadlocked &= is_awaited;
    }
    return has_cleared;
}

void deadlock_mark(struct deadlock_job *jobs, size_t job_count, struct deadlock_pool *pools,
                   size_t pool_count)
{
    struct graph graph = {jobs, jobs + job_count, pools, pools + pool_count};

    for (struct deadlock_job *job = graph.jobs; job < graph.jobs_end; job++)
        job->is_deadlocked = true;
    while (clear_unstuck(graph))
        continue;
    while (clear_bystanders(graph))
        continue;
}
