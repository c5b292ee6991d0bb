/* Whether a deployment may bid for one more replica, whatever room there is. Pure. */
#pragma once

#include "policy/planner/bid.h"

/* Returns the tier of the deployment's next bid, or BID_NONE if it needs no more replicas. */
enum bid_tier eligibility_tier(const struct plan_deployment *deployment);

/* Return why it may not start a new process now, or may not grow at all; or else WHY_NOTHING. */
enum plan_why eligibility_check_start(const struct bid *bid, uint64_t now_ns);
enum plan_why eligibility_check_growth(const struct bids *bids,
                                       const struct plan_deployment *deployment);

/* Returns whether one more replica is justified, if getting it costs `cost_ns` of waiting. */
bool eligibility_pays(const struct plan_deployment *deployment, uint64_t cost_ns);
