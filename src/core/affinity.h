/* Applies policy/queue/affinity.h to a deployment's ring. */
#pragma once

#include "core/request.h"

/* Returns the hash of the spec's affinity header, or of a call's `affinity`; 0 if there is none. */
uint64_t affinity_key_of(const struct request *request);

/* Sets which consumers may not claim each offer that has an affinity key. Returns the mask of those
 * that may claim no offer. Call it every few milliseconds while anything is on offer. */
uint64_t affinity_update_offers(struct deployment *deployment);
