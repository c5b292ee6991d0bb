/* The actions that one planner run asks its caller to carry out. Pure. */
#pragma once

#include "policy/planner/plan.h"

/* While requests wait for room, the planner runs repeatedly, but no more often than this. */
#define PLANNER_TICK_NS MS(25)
#define PLANNER_POLL_NS MS(250) /* The longest period while something is awaited. */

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

/* For the planner: these begin a run, add an action to it, and bring `again_ns` forward. */
void plan_begin_run(struct plan *plan, uint64_t now_ns, struct plan_actions *actions);
void plan_act(enum plan_verb verb, struct plan_deployment *deployment, struct plan_replica *replica,
              struct plan_reason reason);
void plan_run_again(struct plan *plan, uint64_t by_ns);
