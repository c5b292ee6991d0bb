/* One deployment's claim to one more replica: whether it may ask, and what comes of it. Pure.
 *
 * A claim books room for its replica and for one of each callee that has none, all or nothing. Only
 * when all are booked does anyone leave or come. A claim that fails leaves its reason in `wait`. */
#pragma once

#include "policy/planner/action.h"
#include "policy/planner/capacity.h"

/* Once a tier's claims have looked at this many holders and GPUs in one plan, the rest of that tier
 * take only free room. They move up the line as those ahead of them are served. */
enum { BID_EFFORT_MAX = 1600 };

/* What the claims of one plan share. */
struct bids {
    struct capacity room;
    struct plan_actions *actions;
    double busy_cpus;  /* Declared by the replicas of deployments that have requests, */
    size_t busy_count; /* and how many such deployments there are. */
    bool has_guesses;  /* A replica that may have to stay has yet to be measured. */
    bool has_parking;  /* Some replica is parking, after which its host memory can be had. */
    bool has_stuck;    /* Some deployment is stuck. */
    bool has_granted;  /* Some claim has succeeded, so those behind it may fail for its sake; */
    bool has_kept;     /* even on GPUs other than its own. */
    const struct plan_deployment *overdue; /* No caller behind it in line gets a seat. */
    size_t efforts[BID_NONE];

    struct booking *bookings; /* Scratch, for as many as there are deployments. */
    size_t booking_count;
};

/* Also counts the room. */
void bids_init(struct bids *claims, struct plan *plan, uint64_t now_ns,
                 struct plan_actions *actions);
void bids_fini(struct bids *claims);

/* Returns whether the deployment is now assured of one more replica. One that has waited
 * `max_wait` in line for its first puts out even replicas that are waiting for calls. */
bool bid_submit(struct bids *claims, struct plan_deployment *deployment, enum bid_tier tier,
                bool is_ahead);
