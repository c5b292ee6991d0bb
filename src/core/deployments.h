/* All the running deployments, and the carrying out of the plan for them.
 *
 * Callbacks only record what happened, and ask for a deployment to be settled or for a new plan.
 * Both happen in deployments_flush(), before the loop sleeps. */
#pragma once

#include "base/table.h"
#include "core/loader.h"
#include "core/memory_scan.h"
#include "core/tick.h"
#include "policy/memory/pressure.h"
#include "policy/planner/planner.h"
#include "telemetry/events.h"
#include "telemetry/user_metrics.h"

struct deployments {
    uv_loop_t *loop;
    struct loader *loader; /* It has the plan, the GPUs and the processes. */
    struct access_log *access_log;
    struct list apps;   /* See apps.h. */
    size_t going_count; /* Of them. */
    struct list all, dirty;
    struct table requests;
    struct events events;
    struct memory_scanner scanner;
    struct tick tick;
    struct pressure pressure;
    pid_t oom_victim; /* The replica that the kernel has been told to kill first, or 0. */
    struct user_metrics user_metrics;

    bool needs_plan;
    struct plan_actions actions;
    uv_timer_t timer;
    uint64_t sampled_ns; /* When a wait for room last made us look at the machine. */

    uint64_t replicas_started;
    bool has_started; /* The server's first update is over. */
};

/* Its memory must outlive the loop. */
void deployments_init(struct deployments *deployments, uv_loop_t *loop, struct loader *loader,
                      struct access_log *access_log);

/* Kills the replicas. Every request must have ended. */
void deployments_fini(struct deployments *deployments);

void deployments_flush(struct deployments *deployments);
void deployments_on_gpu_sample(struct deployments *deployments);

static inline void deployments_replan(struct deployments *deployments)
{
    deployments->needs_plan = true;
}

static inline bool deployments_are_flushed(const struct deployments *deployments)
{
    return list_empty(&deployments->dirty) && !deployments->needs_plan;
}
