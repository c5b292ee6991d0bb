/* What one deployment's requests ask for, now and lately. Pure.
 *
 * Demand is running plus waiting requests over the target for each replica. Utilisation plays no
 * part: a model can be saturated with its GPU half idle. */
#pragma once

#include "policy/planner/scaling.h"

#include <stdbool.h>

struct demand {
    const struct scaling *scaling;
    uint32_t waiting, running;
    uint64_t observed_ns;

    double run_ns;    /* A moving mean; 0 until a request has finished. */
    double mean_load; /* Over about `look_back_ns`. */
    double waited_ns; /* Summed over requests, since the queue was last empty. */

    double slots;     /* Requests that each replica was running when others last had to wait. */
    double gap_ns;    /* How long it usually has no request for; 0 until known. */
    uint64_t used_ns; /* When it last had one, or 0. */

    uint64_t excess_since_ns; /* Since when it has wanted more than it has, or NEVER; */
    uint64_t excess_ns;       /* and the last time that it did. */
    uint64_t *needed_ns;      /* By count: the last time that it wanted just so many. */
    uint32_t most_needed;
};

void demand_init(struct demand *demand, const struct scaling *scaling, uint64_t now_ns);
void demand_fini(struct demand *demand);

/* The counts have changed, or time has passed. It has `replicas`, starting ones included. O(1). */
void demand_observe(struct demand *demand, uint32_t waiting, uint32_t running, uint32_t replicas,
                    uint64_t now_ns);
void demand_on_finished(struct demand *demand, uint64_t run_ns);

/* Requests a second while its clients are at work; and how likely it is that they still are. */
double demand_pace(const struct demand *demand);
double demand_liveliness(const struct demand *demand, uint64_t now_ns);

/* How many replicas the present requests ask for, however many it may have. */
uint32_t demand_wanted(const struct demand *demand);

/* How far one step may take it from `replicas`. */
uint32_t demand_step_up(const struct demand *demand, uint32_t replicas);

/* Whether it has wanted more for the whole of `up_delay_ns`. */
bool demand_is_overdue(const struct demand *demand);

/* Whether one more replica than `replicas` saves the backlog more waiting than `cost_ns`; and the
 * note that one has been added for that, so that the same waiting does not pay twice. */
bool demand_pays(const struct demand *demand, uint32_t replicas, uint64_t cost_ns);
void demand_spend(struct demand *demand, uint32_t replicas, uint64_t cost_ns);

/* Makes it count as having wanted `replicas` just now. */
void demand_record_needed(struct demand *demand, uint32_t replicas, uint64_t now_ns);

/* When it will have done with fewer than `replicas` for the whole delay, if no more comes. Linear
 * in the most that it has ever wanted. */
uint64_t demand_surplus_at(const struct demand *demand, uint32_t replicas);
