/* The first part of a park or a stop, which the plan may still call off. See policy/planner/protection.h.
 *
 *   close its places ─▶ its requests end ─▶ it is quiet ─▶ seat_park() or replica_stop()
 *
 * The replica is told nothing until then, since an app may end its streams when it hears that it is
 * stopping. Meanwhile its `state` is PARKING, whichever of the two the plan has in mind. */
#pragma once

#include "core/replica.h"

/* For a replica whose `planned` has `may_reopen`. */
void departure_begin(struct replica *replica);

/* Stops a replica for the sake of others, although no plan said so. */
void replica_evict(struct replica *replica);

/* Likewise for its own update, so work after a reply does not call it off. */
void replica_stop_for_update(struct replica *replica);

/* For one that is spent. A lasting stream calls it off only if requests have no other replica. */
void replica_recycle(struct replica *replica);

/* The plan has it as awake again. */
void departure_call_off(struct replica *replica);
