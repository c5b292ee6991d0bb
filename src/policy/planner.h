/* Decides which replicas should exist, and where. Pure. docs/scheduling.md has the rules.
 *
 * Each plan starts afresh from the picture in plan.h. It first lets go of what no one needs. Then
 * deployments claim one replica at a time, most deserving first: those with requests and no
 * replica, then those below their minimum, then the rest, whoever holds least first. A claim that
 * must wait for others to leave keeps their room from the claims behind it. */
#pragma once

#include "policy/plan.h"

/* While anything waits on what others do, plans follow each other this closely. */
#define PLANNER_TICK_NS MS(25)

enum plan_verb {
    PLAN_START, /* `replica` is new: give it an owner. */
    PLAN_WAKE,
    PLAN_PARK,
    PLAN_STOP,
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

/* Costs the number of deployments and replicas, and for each claim that has a chance, the number of
 * replicas that hold room. */
void planner_run(struct plan *plan, uint64_t now_ns, struct plan_actions *actions);

void plan_actions_fini(struct plan_actions *actions);
