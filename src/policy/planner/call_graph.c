#include "policy/planner/call_graph.h"

bool plan_has_calls(const struct plan_deployment *deployment)
{
    return !list_empty(&deployment->callers) || !list_empty(&deployment->callees);
}

bool plan_is_busy(const struct plan_deployment *deployment, enum plan_busyness how)
{
    if (!deployment->demand.running)
        return how == BUSY_AT_ALL && deployment->demand.waiting && plan_present(deployment);
    bool could_lend =
        deployment->resources.gpus && !plan_pinned_count(deployment) && !deployment->is_immovable;
    return how != BUSY_ON_A_SEAT || could_lend || plan_busy_caller(deployment, how);
}

struct plan_deployment *plan_busy_caller(const struct plan_deployment *callee,
                                         enum plan_busyness how)
{
    LIST_EACH (call, &callee->callers, struct plan_call, of_callee)
        if (call->is_declared && plan_is_busy(call->caller, how))
            return call->caller;
    return NULL;
}

struct plan_deployment *plan_waiting_caller(const struct plan_deployment *callee)
{
    LIST_EACH (call, &callee->callers, struct plan_call, of_callee)
        if (call->unanswered)
            return call->caller;
    return NULL;
}

bool plan_mark_stuck_callers(const struct plan_deployment *callee)
{
    LIST_EACH (call, &callee->callers, struct plan_call, of_callee) {
        if (call->unanswered && !call->caller->is_stuck) {
            call->caller->is_stuck = true;
            plan_mark_stuck_callers(call->caller);
        }
    }
    return plan_waiting_caller(callee);
}

enum edges { EDGES_ALL, EDGES_DECLARED, EDGES_UNANSWERED };

/* Marks the callers of `callee`, direct or not, along those edges. Stops and returns true at the
 * first that passes `test`, which may be NULL. */
static bool walk_callers(const struct plan_deployment *callee, enum edges edges,
                         bool (*test)(const struct plan_deployment *), uint64_t mark)
{
    LIST_EACH (call, &callee->callers, struct plan_call, of_callee) {
        if ((edges == EDGES_DECLARED && !call->is_declared) ||
            (edges == EDGES_UNANSWERED && !call->unanswered) || call->caller->upward_mark == mark)
            continue;
        call->caller->upward_mark = mark;
        if ((test && test(call->caller)) || walk_callers(call->caller, edges, test, mark))
            return true;
    }
    return false;
}

static bool may_call(const struct plan_deployment *caller)
{
    return plan_is_busy(caller, caller->is_suspended ? BUSY_RUNNING : BUSY_AT_ALL);
}

bool plan_may_be_called(const struct plan_deployment *callee)
{
    return walk_callers(callee, EDGES_DECLARED, may_call, ++callee->plan->marks);
}

static bool is_draining(const struct plan_deployment *caller)
{
    return caller->counts[PLAN_PARKING] || caller->counts[PLAN_STOPPING];
}

bool plan_blocks_drain(const struct plan_deployment *callee)
{
    return walk_callers(callee, EDGES_UNANSWERED, is_draining, ++callee->plan->marks);
}

static bool is_unloading(const struct plan_deployment *caller)
{
    return caller->is_unloading;
}

bool plan_blocks_update(const struct plan_deployment *callee)
{
    if (!callee->is_unloading)
        return plan_waiting_caller(callee);
    return walk_callers(callee, EDGES_UNANSWERED, is_unloading, ++callee->plan->marks);
}

bool plan_calls(const struct plan_deployment *from, const struct plan_deployment *to)
{
    walk_callers(to, EDGES_ALL, NULL, ++to->plan->marks);
    return from->upward_mark == to->plan->marks;
}
