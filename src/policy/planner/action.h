/* What a plan says to do. */
#pragma once

#include "policy/planner/plan.h"

enum plan_verb {
    PLAN_START, /* `replica` is new: give it an owner. */
    PLAN_WAKE,
    PLAN_PARK,
    PLAN_STOP,
    PLAN_REOPEN, /* Its park or stop is called off: let it take requests again. */
    PLAN_WAIT,   /* Nothing to do but say why. The same reason comes at most twice a minute. */
    PLAN_REFUSE, /* Fail its waiting requests: no replica can come. */
};

struct plan_action {
    enum plan_verb verb;
    struct plan_deployment *deployment;
    struct plan_replica *replica; /* NULL for the last two. No replica has two actions in a plan. */
    struct plan_reason reason;
};

/* Zeroed means empty. It can be used for one plan after another. */
struct plan_actions {
    struct plan_action *items;
    size_t count, capacity;
    uint64_t again_ns; /* When to plan next if nothing happens, or NEVER. */
};

void plan_actions_fini(struct plan_actions *actions);

/* For the planner. */
void plan_actions_add(struct plan_actions *actions, struct plan_action action);
void plan_actions_again(struct plan_actions *actions, uint64_t by_ns);
