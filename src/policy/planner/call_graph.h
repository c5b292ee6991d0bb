/* Questions about which deployments call which. Pure. Each walk is linear in the size of the graph.
 *
 * A request that calls another deployment occupies its replica until the answer comes. Evicting a
 * callee can therefore stall its callers, and a caller cannot drain unless its callees can run. */
#pragma once

#include "policy/planner/state.h"

enum plan_busyness {
    BUSY_AT_ALL,  /* There are requests, and a replica that runs them or is about to. */
    BUSY_RUNNING, /* Requests are running. */
    /* Requests are running, and this deployment or a running caller of it holds a seat that could
     * be lent. While they wait for a callee, that seat is wasted. */
    BUSY_ON_A_SEAT,
};

bool plan_is_busy(const struct plan_deployment *deployment, enum plan_busyness how);

/* Returns whether the deployment calls or is called. */
bool plan_has_calls(const struct plan_deployment *deployment);

/* Returns a declared caller for which plan_is_busy() holds, or NULL. */
struct plan_deployment *plan_busy_caller(const struct plan_deployment *callee,
                                         enum plan_busyness how);

/* Returns a caller, declared or not, that awaits an answer from `callee`; or NULL. */
struct plan_deployment *plan_waiting_caller(const struct plan_deployment *callee);

/* Sets `is_stuck` on the callers, direct or not, that await an answer. Returns whether any do. */
bool plan_mark_stuck_callers(const struct plan_deployment *callee);

/* Returns whether a declared caller, direct or not, runs a request or may still claim one. */
bool plan_may_be_called(const struct plan_deployment *callee);

/* Returns whether a caller, direct or not, that has a draining replica awaits an answer. */
bool plan_blocks_drain(const struct plan_deployment *callee);

/* Returns whether a suspended callee must run after all, because a caller awaits an answer. For a
 * callee that is unloading, only callers that must unload too count, direct or not. */
bool plan_blocks_update(const struct plan_deployment *callee);

/* Returns whether `from` calls `to`, directly or not, by calls that are declared or not. */
bool plan_calls(const struct plan_deployment *from, const struct plan_deployment *to);
