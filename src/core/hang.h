/* Tells a replica that has hung from one that is only slow, by one limit: `hang_timeout`.
 *
 * There is no shorter heartbeat, since a call that holds the GIL would miss it. A request that has
 * run for the limit with no reply gets an error, and is cancelled. The replica has hung if a
 * cancelled or failed call is still running at its limit, or if for as long it has ignored a
 * waiting request, or has said nothing and its event loop has not turned, or has been taking new
 * settings, starting, being parked or being woken. */
#pragma once

#include "core/replica.h"

#define HANG_START_MIN_NS SECONDS(10) /* A limit that suits requests may be short for a start. */

struct request;

/* Tells its consumer that no one waits for the reply. After a disconnect, which WIRE_CANCEL marks
 * with a payload, the call may run on, and is cancelled when it would have timed out. */
void health_abandon_call(const struct request *request, bool has_client_left);

/* A call has failed, and left work behind that keeps its slot. */
void health_on_call_failed(struct consumer *consumer, uint64_t id);
void health_on_call_ended(struct replica *replica, uint64_t id);

/* The limit, as it goes for a replica; and what work gets to act on its cancellation. */
uint64_t health_limit_ns(const struct replica *replica);
uint64_t health_grace_ns(const struct replica *replica);

/* For how long an event loop of it is known not to have turned. */
uint64_t health_blocked_ns(const struct replica *replica, uint64_t now_ns);

/* Call it about once a second, or more often. It may retire the replica, but never frees it. */
void health_check(struct replica *replica, uint64_t now_ns);
