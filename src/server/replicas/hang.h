/* Tells a replica that has hung from one that is only slow, by one limit: `hang_timeout`.
 *
 * There is no shorter heartbeat, since a call that holds the GIL would miss it. A request that has
 * run for the limit with no reply gets an error, and is cancelled. The replica has hung if a
 * cancelled or failed call is still running at its limit, or if for as long it has ignored a
 * waiting request, or has said nothing and its event loop has not turned, or has been taking new
 * settings. */
#pragma once

#include "server/replicas/replica.h"

/* Its call has been told to end, and may take a while to. `started_ns` is the call's. */
void hang_note_cancelled(struct replica *replica, uint64_t id, uint64_t started_ns);
void hang_note_ended(struct replica *replica, uint64_t id);

/* Call it about once a second, or more often. It may retire the replica, but never frees it. */
void hang_check(struct replica *replica, uint64_t now_ns);
