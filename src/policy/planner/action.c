#include "policy/planner/action.h"

#include "base/alloc.h"

#include <stdlib.h>

void plan_actions_add(struct plan_actions *actions, struct plan_action action)
{
    if (actions->count == actions->capacity) {
        actions->capacity = 2 * actions->capacity + 16;
        actions->items = alloc_resize(actions->items, actions->capacity * sizeof action);
    }
    actions->items[actions->count++] = action;
}

void plan_actions_again(struct plan_actions *actions, uint64_t by_ns)
{
    actions->again_ns = units_min(actions->again_ns, by_ns);
}

void plan_actions_fini(struct plan_actions *actions)
{
    free(actions->items);
    *actions = (struct plan_actions){0};
}
