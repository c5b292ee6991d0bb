/* All the running deployments. Runs the planner for them, and carries out its actions.
 *
 * Callbacks only record what happened, and mark a deployment dirty or ask for a new plan. The work
 * is done in deployments_flush(), before the loop sleeps. */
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
    struct loader *loader; /* Holds the plan, the GPUs and the processes. */
    struct access_log *access_log;
    struct list apps;   /* See apps.h. */
    size_t going_count; /* How many of `apps` are draining. */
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
    uv_timer_t timer;    /* For the next plan that the planner asked for. */
    uint64_t sampled_ns; /* When the machine was last measured for a wait for room. */

    uint64_t replicas_started;
    bool has_started; /* The server's first update is over. */
};

/* `deployments` must outlive the loop. */
void deployments_init(struct deployments *deployments, uv_loop_t *loop, struct loader *loader,
                      struct access_log *access_log);

/* Kills the replicas. Every request must have ended. */
void deployments_fini(struct deployments *deployments);

/* Dispatches for each dirty deployment, and plans, until neither is needed. */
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
