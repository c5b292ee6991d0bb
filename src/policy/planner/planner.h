/* Decides which replicas should exist, and where. Pure. docs/scheduling.md has the rules.
 *
 * Each plan starts afresh from the picture in plan.h. It first lets go of what no one needs. Then
 * deployments claim one replica at a time, most deserving first: those with requests and no
 * replica, then those below their minimum, then the rest, whoever holds least first. A claim that
 * must wait for others to leave keeps their room from the claims behind it.
 *
 * Two kinds are first heard ahead of their place: callees that a leaving replica waits for, since
 * the line may be waiting for that replica; and growth by waking, since a load idles its seat. */
#pragma once

#include "policy/planner/action.h"

/* While requests wait on what others do, plans follow each other: no more closely than this. */
#define PLANNER_TICK_NS MS(25)

/* Costs the number of deployments and replicas, and searches for room that bid.h bounds. */
void planner_run(struct plan *plan, uint64_t now_ns, struct plan_actions *actions);
