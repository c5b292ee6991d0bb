/* Decides which replicas should exist, and where. Pure. docs/scheduling.md has the rules.
 *
 * Each run starts afresh from the model in state.h, and has four steps:
 * - Stop or park the replicas that are no longer needed (eviction.h).
 * - Let deployments bid for one replica at a time (bid.h). Those that are needed and have no
 *   replica go first, then those below their minimum, then the rest, least room held first.
 * - Place each bid where requests would wait least (placement.h), evicting others if the rules
 *   allow (preemption.h). A bid that must wait for its victims keeps their room from later bids.
 * - Cancel drains that would not end (protection.h), and report why each deployment waits. */
#pragma once

#include "policy/planner/plan.h"

/* Fills `plan->actions`. Linear in deployments and replicas, plus searches that bid.h bounds. */
void planner_run(struct plan *plan, uint64_t now_ns);
