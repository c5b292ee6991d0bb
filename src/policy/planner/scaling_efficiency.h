/* Whether adding replicas has added throughput. Pure.
 *
 * If a GPU or a database is the real limit, more replicas only waste room. Throughput is measured
 * only while the deployment is saturated, which means that requests wait. The count at most doubles
 * between measurements, so that there is a figure to compare with. Zeroed means "nothing known". */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct throughput {
    uint32_t replicas;
    uint64_t saturated_ns, finished;
};

struct scaling_efficiency {
    struct throughput present, earlier;
    uint32_t tried_replicas; /* The count that last ran saturated for a while. */
    double reviewed_rate;    /* The rate of `present` when it was last reviewed, or 0. */
    uint64_t observed_ns;
    bool is_saturated;
    bool was_flat;    /* The last verdict was "no gain". It stands until there is new data. */
    bool was_retried; /* One "no gain" verdict was discarded, so the next is believed. */
};

/* Records the count of awake replicas, and whether requests are waiting. O(1). */
void efficiency_observe(struct scaling_efficiency *efficiency, uint32_t awake, bool is_saturated,
                        uint64_t now_ns);
void efficiency_on_finished(struct scaling_efficiency *efficiency);

/* Returns whether the present count does little more than a smaller one did. That result expires
 * if it is the first, if it rests on a short measurement, or if the workload changes. */
bool efficiency_is_flat(const struct scaling_efficiency *efficiency);

/* Returns the most replicas to ask for before the next measurement. */
uint32_t efficiency_next_count(const struct scaling_efficiency *efficiency, uint32_t min_replicas);

double efficiency_rate(const struct throughput *measured); /* Requests a second. */
