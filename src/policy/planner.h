/* Decides which replicas should exist. Pure: what there is and the time in, an action out.
 *
 * Counts are fixed. A deployment that autoscales runs its initial count, and at least one. */
#pragma once

#include "policy/backoff.h"

#include <stdbool.h>

struct plan_scaling {
    uint32_t min_replicas, max_replicas, initial_replicas;
};

/* What the planner knows of a deployment. */
struct plan_deployment {
    struct plan_scaling scaling;
    struct backoff backoff;
    uint32_t starting, awake;
    bool closed; /* It will never have another request. */
};

enum plan_verb { PLAN_WAIT, PLAN_START, PLAN_DRAIN };

struct plan_action {
    enum plan_verb verb;
    uint64_t again_ns; /* For PLAN_WAIT: when to ask again if nothing changes, or NEVER. */
};

uint32_t plan_target(const struct plan_scaling *scaling);

/* Apply the action and ask again, until it is PLAN_WAIT. */
struct plan_action plan_next(const struct plan_deployment *deployment, uint64_t now_ns);
