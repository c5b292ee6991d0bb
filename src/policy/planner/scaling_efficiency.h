/* Whether more replicas have bought more throughput. Pure.
 *
 * Throughput is measured only while requests wait, when the replicas are the limit. If a device or
 * a database is the real limit, adding replicas wastes room. So that there is a figure to compare
 * with, the count at most doubles between measurements. Zeroed means "nothing known". */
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
    double settled_rate;     /* Of `present`, when it was last reviewed; or 0. */
    uint64_t observed_ns;
    bool is_saturated;
    bool was_flat;    /* The verdict that stands until `present` has one of its own. */
    bool was_doubted; /* The last verdict lapsed, so the next is a second opinion. */
};

/* O(1). */
void efficiency_observe(struct scaling_efficiency *gain, uint32_t awake, bool is_saturated, uint64_t now_ns);
void efficiency_on_finished(struct scaling_efficiency *gain);

/* Whether the present count does little more than a smaller one did. The verdict lapses if it
 * is the first, if it rests on a short measurement, or if the work changes. */
bool efficiency_is_flat(const struct scaling_efficiency *gain);

/* The most replicas to ask for before the next measurement. */
uint32_t efficiency_next_count(const struct scaling_efficiency *gain, uint32_t min_replicas);

double efficiency_rate(const struct throughput *sample); /* Requests a second. */
