#include "policy/planner/action.h"

#include "base/alloc.h"

#include <stdlib.h>

void plan_begin_run(struct plan *plan, uint64_t now_ns, struct plan_actions *actions)
{
    plan->now_ns = now_ns;
    plan->actions = actions;
    actions->count = 0;
    actions->again_ns = NEVER;
}

void plan_act(enum plan_verb verb, struct plan_deployment *deployment, struct plan_replica *replica,
              struct plan_reason reason)
{
    struct plan_actions *actions = deployment->plan->actions;
    struct plan_action action = {verb, deployment, replica, reason};

    if (actions->count == actions->capacity) {
        actions->capacity = 2 * actions->capacity + 16;
        actions->items = alloc_resize(actions->items, actions->capacity * sizeof action);
    }
    actions->items[actions->count++] = action;
}

void plan_run_again(struct plan *plan, uint64_t by_ns)
{
    plan->actions->again_ns = units_min(plan->actions->again_ns, by_ns);
}

void plan_actions_fini(struct plan_actions *actions)
{
    free(actions->items);
    *actions = (struct plan_actions){0};
}
