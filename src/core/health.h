/* Finds replicas that have hung, or that fail their health checks, and has them replaced.
 *
 * One limit, `hang_timeout`, tells a hang from slowness. There is no shorter heartbeat, since a
 * call that holds the GIL would miss it. A replica runs its own health checks; the core times them
 * and counts the failures. docs/lifecycle.md has each rule, under "Hangs". */
#pragma once

#include "core/replica.h"

struct request;

/* Tells a request's consumer that no one waits for the reply. After a disconnect, which WIRE_CANCEL
 * marks with a payload, the call may run on, and is cancelled when it would have timed out. */
void health_abandon_call(const struct request *request, bool has_client_left);

/* Track a call that was cancelled or has failed, and keeps its slot until WIRE_ENDED. `cancel_ns`
 * is when to cancel it, or NEVER. */
void health_track_call(struct consumer *consumer, uint64_t id, uint64_t started_ns,
                       uint64_t cancel_ns);
void health_on_call_ended(struct replica *replica, uint64_t id);

/* Handles "has_checks", "checking" and "checked", and ignores any other `op`. */
void health_on_message(struct consumer *consumer, const char *op, const char *error);

/* The hang timeout, at least 2 s; and the time that cancelled work gets to end. */
uint64_t health_limit_ns(const struct replica *replica);
uint64_t health_grace_ns(const struct replica *replica);

/* Returns the longest that any of the replica's event loops is known to have been blocked. */
uint64_t health_blocked_ns(const struct replica *replica, uint64_t now_ns);

/* Runs every check. Call it at least once a second. It may stop the replica, but never frees it. */
void health_check(struct replica *replica, uint64_t now_ns);
