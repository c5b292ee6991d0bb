/* Whether a deployment may ask for one more replica, before any room is looked for. Pure. */
#pragma once

#include "policy/planner/claim.h"

/* What its next claim would be, as things stand. */
enum claim_tier bar_tier(const struct plan_deployment *deployment);

/* Why it may not start a new process now; and why it may not grow at all. Or WHY_NOTHING. */
enum plan_why bar_to_starting(const struct claim *claim, uint64_t now_ns);
enum plan_why bar_to_growing(const struct claims *claims, const struct plan_deployment *deployment);

/* Whether one more replica is worth `cost_ns` of waiting. */
bool bar_pays(const struct plan_deployment *deployment, uint64_t cost_ns);
