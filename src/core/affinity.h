/* Applies policy/queue/affinity.h to a deployment's ring. */
#pragma once

#include "core/request.h"

/* From the spec's header, or a call's `affinity`. 0 if it has none. */
uint64_t affinity_key_of(const struct request *request);

/* Says anew who may claim each offer that has a key. Returns the replicas that may claim no offer,
 * as ring_consumer_bit()s. Call it at least every few milliseconds while anything is on offer. */
uint64_t affinity_update_offers(struct deployment *deployment);
