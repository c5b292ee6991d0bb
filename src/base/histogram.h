/* A histogram of durations, from 10 µs to 1,000 s. Zeroed means empty.
 *
 * Each power of ten has sixteen buckets, none wider than a quarter of its lower end. Their ends are
 * round numbers, among them 1, 2.5 and 5, so a coarser histogram of such buckets is exact. */
#pragma once

#include <stdint.h>

enum { HISTOGRAM_BUCKETS = 8 * 16 + 2 }; /* Includes one below the range, and one above. */

struct histogram {
    uint64_t count;
    double sum_ns;
    uint64_t buckets[HISTOGRAM_BUCKETS];
};

void histogram_record(struct histogram *histogram, uint64_t duration_ns);
void histogram_add(struct histogram *to, const struct histogram *from);

/* Counts the durations of at most `bound_ns`, which should be the upper end of a bucket. */
uint64_t histogram_count_up_to(const struct histogram *histogram, uint64_t bound_ns);

/* Returns the quantile `share` (0.99 for p99), interpolated within its bucket, or 0 if empty. */
uint64_t histogram_quantile_ns(const struct histogram *histogram, double share);
