/* How many replicas one deployment's requests call for, now and lately. Pure.
 *
 * Demand is running plus waiting requests, divided by the target for each replica. Utilisation
 * plays no part: a model can be saturated with its GPU half idle. */
#pragma once

#include "policy/planner/scaling.h"

#include <stdbool.h>

struct demand {
    const struct scaling *scaling;
    uint32_t waiting, running;
    uint64_t observed_ns;

    double run_ns;    /* The moving mean of run times, or 0 until a request has finished. */
    double mean_load; /* The mean of running plus waiting requests, over about `look_back_ns`. */
    double waited_ns; /* The sum of all requests' waits since the queue was last empty. */

    double slots;     /* Requests that each replica was running when others last had to wait. */
    double gap_ns;    /* The usual length of a period with no request, or 0 until known. */
    uint64_t used_ns; /* When the deployment last had a request, or 0. */

    uint64_t excess_since_ns; /* Since when it has wanted more replicas than it has, or NEVER. */
    uint64_t excess_ns;       /* When the deployment last wanted more replicas. */
    uint64_t *needed_ns;      /* For each count, when it last wanted exactly that many replicas. */
    uint32_t most_needed;
};

void demand_init(struct demand *demand, const struct scaling *scaling, uint64_t now_ns);
void demand_fini(struct demand *demand);

/* Records new counts, or that time has passed. `replicas` includes starting ones. O(1). */
void demand_observe(struct demand *demand, uint32_t waiting, uint32_t running, uint32_t replicas,
                    uint64_t now_ns);
void demand_on_finished(struct demand *demand, uint64_t run_ns);

/* The requests a second while clients are active, and the chance that they are still active. */
double demand_rate(const struct demand *demand);
double demand_activity(const struct demand *demand, uint64_t now_ns);

/* Returns how many replicas the present requests call for, ignoring the maximum. */
uint32_t demand_wanted(const struct demand *demand);

/* Returns the most replicas that one scaling step may reach from `replicas`. */
uint32_t demand_step_up(const struct demand *demand, uint32_t replicas);

/* Returns whether the deployment has wanted more replicas for the whole of `up_delay_ns`. */
bool demand_is_overdue(const struct demand *demand);

/* Returns whether one more replica would save the waiting requests more than `cost_ns` in all. */
bool demand_pays(const struct demand *demand, uint32_t replicas, uint64_t cost_ns);

/* Records that a replica was added, so that the same waiting does not justify another. */
void demand_spend(struct demand *demand, uint32_t replicas, uint64_t cost_ns);

/* Records that `replicas` are needed now, which restarts their downscale delay. */
void demand_record_needed(struct demand *demand, uint32_t replicas, uint64_t now_ns);

/* Returns when the downscale delay of the `replicas`th replica ends, if demand does not return.
 * Linear in the most replicas that it has ever wanted. */
uint64_t demand_surplus_at(const struct demand *demand, uint32_t replicas);
