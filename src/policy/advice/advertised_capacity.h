/* How much of an app's traffic this node asks a balancer for. Pure.
 *
 * A request that a node holds cannot move to another, so a node asks for what it can start at once,
 * and the balancer keeps the rest in one queue for the fleet. It asks for more only where that
 * buys something: to cover the network's delay, and so that its own planner sees enough demand to
 * start replicas and to keep them. */
#pragma once

#include "policy/planner/scaling.h"

#include <stdbool.h>

enum {
    ADVERTISED_LIMIT_MAX = 1000000,

    /* Weights, in percent. None is 0, or an app that sleeps on every node could never wake. */
    ADVERTISED_ASLEEP = 1,
    ADVERTISED_BUSY = 25,
    ADVERTISED_FREE = 100,
};

/* Of the deployment that takes the app's requests, except where it says otherwise. */
struct advertised_facts {
    uint32_t replicas; /* Awake. */
    uint32_t slots;    /* What one may run at once; or 0 for no limit. */
    uint32_t overlap;  /* What one does run at once, which is 1 if its code blocks. */
    uint32_t unfinished, waiting_max;
    double run_ns;      /* The mean; or 0. */
    uint64_t oldest_ns; /* The age of the oldest unfinished request. */

    /* As the planner has them, in processes. */
    const struct scaling *scaling;
    uint32_t present;
    bool cannot_grow; /* It wants more, and lacks room or would gain nothing. */

    bool is_awake;       /* Each of the app's deployments has an awake replica. */
    uint32_t in_transit; /* The node's requests that are still arriving, or already answered. */
};

struct advertised_capacity {
    uint32_t weight;
    uint32_t limit; /* From 1 to ADVERTISED_LIMIT_MAX. */
};

struct advertised_capacity advertised_capacity_of(const struct advertised_facts *facts);
