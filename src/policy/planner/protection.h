/* What a replica would lose by leaving, and so how it may make way for another deployment. Pure.
 *
 *   State, or work after its reply    It may be parked, but not stopped.
 *   A lasting stream                  It may be neither, unless it `cuts_streams`.
 *
 * A replica that drains takes no requests, so an endless stream would shut out its own deployment
 * as well as the one that waits. A stream is therefore "lasting" once it has outlived its replica's
 * patience, and a drain that meets one is called off. The patience grows each time that such a
 * stream ends while another deployment waits, so a flow of finite streams does give up its turn.
 * The same goes for a replica whose room is wanted by its next version, or by its replacement. */
#pragma once

#include "policy/planner/action.h"
#include "policy/planner/preemption.h"

#define STREAM_GRACE_FIRST_NS SECONDS(5)
#define STREAM_GRACE_MAX_NS SECONDS(600)

/* How long a deployment is not parked after a failure that is likely to recur. */
#define PLAN_NO_PARKING_NS SECONDS(600)

/* Whether it has state or unfinished work, so that only its own update may stop it. */
bool protection_must_keep(const struct plan_replica *replica);

bool protection_has_long_stream(const struct plan_replica *replica, uint64_t now_ns);

/* Either of those. */
bool protection_forbids_stop(const struct plan_replica *replica, uint64_t now_ns);

/* For one that is draining: whether it is spent, and its deployment can do without it. */
bool protection_is_replaced(const struct plan_replica *replica);

/* Whether the driver can be asked to park a replica of it now. */
bool protection_can_park(const struct plan_deployment *deployment);

/* Whether it has work that cannot go on until it is awake again. */
bool protection_has_paused_work(const struct plan_replica *replica);

/* Whether the claim is to wake a replica, because a new one would stand in for one that must be
 * kept. */
bool protection_forbids_start(const struct bid *claim);

/* Before the claims: brings each replica's patience, and what holds each deployment, up to date. */
void protection_prepare(struct plan *plan, uint64_t now_ns);

/* After them: calls off the drains that have met a lasting stream, or work. */
void protection_review_drains(struct plan_deployment *deployment, uint64_t now_ns, struct plan_actions *actions);
