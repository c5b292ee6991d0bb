/* Whether a deployment may ask for one more replica, before any room is looked for. Pure. */
#pragma once

#include "policy/planner/bid.h"

/* What its next claim would be, as things stand. */
enum bid_tier eligibility_tier(const struct plan_deployment *deployment);

/* Why it may not start a new process now; and why it may not grow at all. Or WHY_NOTHING. */
enum plan_why eligibility_check_start(const struct bid *claim, uint64_t now_ns);
enum plan_why eligibility_check_growth(const struct bids *claims, const struct plan_deployment *deployment);

/* Whether one more replica is worth `cost_ns` of waiting. */
bool eligibility_pays(const struct plan_deployment *deployment, uint64_t cost_ns);
