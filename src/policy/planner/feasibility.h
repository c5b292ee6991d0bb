/* Detects at start-up, from what deployments declare, that some could never run. Pure. */
#pragma once

#include "policy/planner/plan.h"

/* Checks that each deployment fits beside all pinned replicas, with one replica of its own and one
 * of each callee. Returns NULL, or a message for the caller to free. */
char *feasibility_check(const struct plan *plan);
