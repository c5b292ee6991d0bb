#include "core/deployments.h"

#include "core/apps.h"
#include "core/departure.h"
#include "core/reclaim.h"
#include "core/request.h"
#include "core/resources.h"
#include "core/seat.h"
#include "policy/planner/reason.h"

#include <stdlib.h>

#define RESAMPLE_NS SECONDS(1)

static void note_demand(struct deployment *deployment, uint64_t now_ns)
{
    const struct queue *queue = &deployment->dispatch.queue;

    metering_observe(deployment, now_ns);
    if (plan_on_demand(deployment->planned, queue->waiting, queue->running, now_ns))
        deployments_replan(deployment->deployments);
}

static void note_streams(struct replica *replica)
{
    uint64_t since_ns = NEVER;

    LIST_EACH (request, &replica->requests, struct request, in_replica)
        if (request->status)
            since_ns = units_min(since_ns, request->replied_ns);
    replica->planned->is_streaming = since_ns != NEVER;
    replica->planned->streaming_since_ns = since_ns;
}

static void bring_up_to_date(struct deployment *deployment, uint64_t now_ns)
{
    dispatch_collect(deployment);
    note_demand(deployment, now_ns);
    LIST_EACH (replica, &deployment->replicas, struct replica, link) {
        struct plan_replica *planned = replica->planned;
        note_streams(replica);
        const struct request *oldest = LIST_FIRST(&replica->requests, struct request, in_replica);
        planned->running = replica_running(replica);
        planned->oldest_ns =
            oldest ? oldest->started_ns : units_max(replica->used_ns, planned->since_ns);
        activity_follow(replica, now_ns);
        bool is_in_use = planned->running || planned->has_background_work;
        planned->used_ns = is_in_use ? now_ns : units_max(planned->used_ns, replica->used_ns);
        seat_watch_turn(replica);
    }
}

/* The plan has given its host memory away already. */
static bool is_dropped(const struct plan_action *action)
{
    return action->replica->was_parked &&
           (action->reason.why == WHY_HOST_MEMORY || action->reason.why == WHY_REPLACED);
}

static void carry_out(const struct plan_action *action)
{
    struct deployment *deployment = action->deployment->owner;

    metering_record_action(action);
    switch (action->verb) {
    case PLAN_START:
        replica_start(deployment, action->replica);
        break;
    case PLAN_WAKE:
        seat_wake(action->replica->owner);
        break;
    case PLAN_PARK:
    case PLAN_STOP:
        if (action->replica->may_reopen)
            departure_begin(action->replica->owner);
        else
            replica_stop(action->replica->owner, is_dropped(action));
        break;
    case PLAN_REOPEN:
        departure_call_off(action->replica->owner);
        break;
    case PLAN_REFUSE: {
        char *why = reason_for_wait(action->deployment, action->reason);
        deployment_refuse(deployment, false, why);
        free(why);
        break;
    }
    case PLAN_WAIT:
        break;
    }
}

/* Other programs may have given back what someone is waiting for. */
static void watch_room(struct deployments *deployments, uint64_t now_ns)
{
    LIST_EACH (deployment, &deployments->all, struct deployment, link) {
        enum plan_why why = deployment->planned->wait.why;
        if (now_ns - deployments->sampled_ns < RESAMPLE_NS)
            return;
        if (why == WHY_NO_SEAT || why == WHY_NO_HOST_MEMORY || why == WHY_NEVER_FITS) {
            deployments->sampled_ns = now_ns;
            if (why != WHY_NO_SEAT)
                memory_scan_soon(&deployments->scanner);
            if (deployment->planned->resources.gpus)
                gpus_sample(&deployments->loader->gpus);
        }
    }
}

static void on_timer(uv_timer_t *timer)
{
    deployments_replan(CONTAINER_OF(timer, struct deployments, timer));
}

static void run_plan(struct deployments *deployments)
{
    struct plan_actions *actions = &deployments->actions;
    struct loader *loader = deployments->loader;
    uint64_t now_ns = uv_hrtime();

    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        bring_up_to_date(deployment, now_ns);
    resources_update_gpus(&loader->plan, &loader->gpus);
    reclaim_run(deployments, now_ns);
    deployments->needs_plan = false;
    planner_run(&loader->plan, now_ns, actions);

    /* All are put into words first, while the plan is as they were decided on. */
    for (size_t i = 0; i < actions->count; i++)
        if (actions->items[i].verb != PLAN_REFUSE && actions->items[i].reason.why != WHY_CLOSED)
            events_add(&deployments->events, reason_for_action(&actions->items[i], now_ns));
    for (size_t i = 0; i < actions->count; i++)
        carry_out(&actions->items[i]);
    watch_room(deployments, now_ns);

    if (actions->again_ns == NEVER)
        uv_timer_stop(&deployments->timer);
    else
        uv_timer_start(&deployments->timer, on_timer, units_ms_until(actions->again_ns, now_ns), 0);
}

void deployments_flush(struct deployments *deployments)
{
    while (!deployments_are_flushed(deployments)) {
        struct deployment *deployment =
            LIST_FIRST(&deployments->unsettled, struct deployment, unsettled);
        if (!deployment) {
            run_plan(deployments);
            continue;
        }
        list_remove(&deployment->unsettled);
        dispatch_flush(deployment);
        note_demand(deployment, uv_hrtime());
    }
}

/* The plan would wait for ever to wake a replica that keeps state, rather than start another. */
static void retire_if_lost(struct replica *replica)
{
    const struct gpus *gpus = &replica->deployment->deployments->loader->gpus;

    for (unsigned i = 0; i < gpus->count && replica->state == PLAN_PARKED; i++)
        if (replica->planned->gpu_mask >> i & 1 && gpus->devices[i].is_lost)
            replica_retire(replica, "was parked on a GPU that is lost");
}

void deployments_on_gpu_sample(struct deployments *deployments)
{
    LIST_EACH (deployment, &deployments->all, struct deployment, link) {
        metering_record_gpu_sample(deployment);
        LIST_EACH (replica, &deployment->replicas, struct replica, link) {
            replica_note_measured(replica);
            retire_if_lost(replica);
        }
    }
    deployments_replan(deployments);
}

void deployments_init(struct deployments *deployments, uv_loop_t *loop, struct loader *loader,
                      struct access_log *access_log)
{
    *deployments = (struct deployments){.loop = loop, .loader = loader, .access_log = access_log};
    list_init(&deployments->apps);
    list_init(&deployments->all);
    list_init(&deployments->unsettled);
    uv_timer_init(loop, &deployments->timer);
    memory_scanner_init(&deployments->scanner, deployments);
    tick_init(&deployments->tick, loop);
}

void deployments_fini(struct deployments *deployments)
{
    APPS_EACH (app, deployments)
        app_free(app);
    memory_scanner_fini(&deployments->scanner);
    tick_fini(&deployments->tick);
    uv_close((uv_handle_t *)&deployments->timer, NULL);
    plan_actions_fini(&deployments->actions);
    user_metrics_fini(&deployments->user_metrics);
    events_fini(&deployments->events);
    table_fini(&deployments->requests);
}
