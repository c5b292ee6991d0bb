#include "policy/planner/protection.h"

enum { PATIENCE_FACTOR = 4 };
#define RECHECK_NS MS(250)

bool protection_must_keep(const struct plan_replica *replica)
{
    return replica->state != PLAN_STARTING && replica->state != PLAN_STOPPING &&
           (replica->deployment->resources.keeps_state || replica->has_background_work);
}

static uint64_t patience_ns(const struct plan_replica *replica)
{
    return units_max(replica->patience_ns, STREAM_GRACE_FIRST_NS);
}

bool protection_has_long_stream(const struct plan_replica *replica, uint64_t now_ns)
{
    return replica->is_streaming && !replica->deployment->resources.cuts_streams &&
           now_ns >= replica->streaming_since_ns + patience_ns(replica);
}

bool protection_forbids_stop(const struct plan_replica *replica, uint64_t now_ns)
{
    return protection_must_keep(replica) || protection_has_long_stream(replica, now_ns);
}

bool protection_is_replaced(const struct plan_replica *replica)
{
    return replica->is_recycling && plan_present(replica->deployment);
}

bool protection_can_park(const struct plan_deployment *deployment)
{
    return deployment->resources.gpus && deployment->plan->can_park && !deployment->park_not_before_ns;
}

bool protection_has_paused_work(const struct plan_replica *replica)
{
    return replica->has_background_work && !replica->may_reopen &&
           (replica->state == PLAN_PARKING || replica->state == PLAN_PARKED ||
            replica->state == PLAN_WAKING);
}

bool protection_forbids_start(const struct bid *claim)
{
    const struct plan_deployment *deployment = claim->deployment;

    if (deployment->is_closed && deployment->has_paused_work)
        return true;
    if (plan_kept(deployment) >= deployment->resources.scaling.max_replicas)
        return deployment->resources.keeps_state || deployment->has_paused_work;
    return claim->tier == BID_MINIMUM && deployment->assured >= plan_minimum(deployment);
}

/* ---- Patience ---- */

/* As of the last plan. */
static bool waits_for_others(const struct plan_deployment *deployment)
{
    enum plan_why why = deployment->wait.why;

    return (deployment->demand.waiting || deployment->is_canary) &&
           (plan_awaits_room(why) || why == WHY_MAKING_WAY || why == WHY_AWAITING_TURN);
}

static void adjust_patience(struct plan_replica *replica, bool is_contended, uint64_t now_ns)
{
    bool has_ended =
        replica->had_lasting_stream &&
        (!replica->is_streaming || replica->streaming_since_ns != replica->lasting_since_ns);

    if (has_ended && is_contended)
        replica->patience_ns =
            units_min(PATIENCE_FACTOR * patience_ns(replica), STREAM_GRACE_MAX_NS);
    else if (!is_contended && replica->state == PLAN_AWAKE)
        replica->patience_ns = 0;
    replica->had_lasting_stream = protection_has_long_stream(replica, now_ns);
    replica->lasting_since_ns = replica->streaming_since_ns;
}

/* One large request is no reason to keep all the others waiting behind a hold for ever. */
static void forget_overflow_if_overdue(struct plan_deployment *deployment, uint64_t now_ns)
{
    if (deployment->overflow_gpu_bytes && list_empty(&deployment->replicas) &&
        now_ns >= units_after(deployment->starved_since_ns, deployment->plan->max_wait_ns)) {
        deployment->overflow_gpu_bytes = deployment->gpu_bytes = 0;
        deployment->is_measured = false;
    }
}

/* An old version is put out for its update, whatever it holds. */
static bool is_immovable(const struct plan_replica *replica, uint64_t now_ns)
{
    return replica->state == PLAN_AWAKE && !replica->deployment->is_outgoing &&
           (protection_has_long_stream(replica, now_ns) ||
            (protection_must_keep(replica) && !protection_can_park(replica->deployment)));
}

void protection_prepare(struct plan *plan, uint64_t now_ns)
{
    size_t waiting_count = 0;

    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        waiting_count += waits_for_others(deployment);
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link) {
        bool is_contended = waiting_count > waits_for_others(deployment) || deployment->is_unloading;

        if (deployment->obstacle.hold)
            forget_overflow_if_overdue(deployment, now_ns);
        deployment->obstacle = (struct plan_blocker){PROTECTED_NOT};
        if (now_ns >= deployment->park_not_before_ns)
            deployment->park_not_before_ns = 0;
        deployment->has_paused_work = deployment->is_immovable = false;
        LIST_EACH (replica, &deployment->replicas, struct plan_replica, link) {
            adjust_patience(replica, is_contended || replica->is_recycling, now_ns);
            deployment->has_paused_work |= replica->has_background_work && replica->state == PLAN_PARKED;
            deployment->is_immovable |= is_immovable(replica, now_ns);
        }
    }
}

/* ---- Calling off a drain ---- */

/* Why the drain should not go on, or WHY_NOTHING. */
static enum plan_why judge_drain(const struct plan_replica *replica, uint64_t now_ns)
{
    if (replica->has_background_work && !replica->ignores_background_work)
        return WHY_AT_WORK;
    /* No one misses a surplus replica, however long it takes to go. */
    if (replica->is_surplus && !replica->deployment->demand.waiting)
        return WHY_NOTHING;
    return protection_has_long_stream(replica, now_ns) ? WHY_STREAMING : WHY_NOTHING;
}

void protection_review_drains(struct plan_deployment *deployment, uint64_t now_ns, struct plan_actions *actions)
{
    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link) {
        /* No event tells of a stream's age or end. */
        if ((replica->is_recycling && replica->state == PLAN_AWAKE) || deployment->is_unloading)
            plan_actions_again(actions, now_ns + RECHECK_NS);
        if (!replica->may_reopen || replica->since_ns == now_ns)
            continue;
        enum plan_why why = judge_drain(replica, now_ns);
        bool is_replaced = replica->state == PLAN_STOPPING &&
                           (plan_kept(deployment) >= deployment->resources.scaling.max_replicas ||
                            protection_is_replaced(replica));

        if (why == WHY_AT_WORK && deployment->is_outgoing && deployment->is_suspended) {
            plan_on_stopping(replica, now_ns); /* Being told to stop may be what ends its work. */
            plan_actions_add(
                actions,
                (struct plan_action){PLAN_STOP, deployment, replica, {WHY_UPDATED, deployment}});
        } else if (why && !is_replaced) {
            plan_on_reopened(replica, now_ns);
            plan_actions_add(actions,
                             (struct plan_action){PLAN_REOPEN, deployment, replica, {why}});
        } else if (why == WHY_AT_WORK) {
            replica->ignores_background_work = true;
        }
    }
}
