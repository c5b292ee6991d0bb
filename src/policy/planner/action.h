/* The actions that one planner run asks its caller to carry out. Pure. */
#pragma once

#include "policy/planner/plan.h"

/* While requests wait for room, the planner runs repeatedly, but no more often than this. */
#define PLANNER_TICK_NS MS(25)

enum plan_verb {
    PLAN_START, /* `replica` is new. Call plan_adopt_replica(). */
    PLAN_WAKE,
    PLAN_PARK,
    PLAN_STOP,
    PLAN_REOPEN, /* The replica's drain is cancelled, so it takes requests again. */
    PLAN_WAIT,   /* Only report why. The same reason comes at most twice a minute. */
    PLAN_REFUSE, /* Fail the waiting requests, since no replica can be started. */
};

struct plan_action {
    enum plan_verb verb;
    struct plan_deployment *deployment;
    struct plan_replica *replica; /* NULL for WAIT and REFUSE. Each has at most one action a run. */
    struct plan_reason reason;
};

/* Zeroed means empty. It can be reused for each run. */
struct plan_actions {
    struct plan_action *items;
    size_t count, capacity;
    uint64_t again_ns; /* When to plan next if nothing happens, or NEVER. */
};

void plan_actions_fini(struct plan_actions *actions);

/* The planner fills the list with these. The second brings `again_ns` forward to `by_ns`. */
void plan_actions_add(struct plan_actions *actions, struct plan_action action);
void plan_actions_again(struct plan_actions *actions, uint64_t by_ns);
