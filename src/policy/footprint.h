/* One replica's host memory over its life. Pure. Zeroed means "not yet seen".
 *
 * A replica grows under its first requests, and perhaps again when a larger one comes. Any copy of
 * it would do the same, so that counts towards what its deployment needs. Growth that goes on,
 * request after request, is a leak, and counts only against this replica. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct footprint {
    uint64_t started, answered; /* Requests. The caller counts them. */
    bool is_admitted;           /* It may take requests; see pressure.h. */
    bool is_unreserved;         /* The plan keeps no room for it to grow into. */

    uint64_t own_bytes;    /* What it shares with no one. */
    uint64_t normal_bytes; /* The most that it has had, short of leaking. */
    double growth_per_s;   /* Lately; 0 unless it leaks. */
    bool is_warm;          /* It has been seen after real work. */

    uint64_t observed_ns, first_started_ns;
    uint64_t risen_bytes, risen_started; /* As of its last rise. */
    unsigned rises;
};

void footprint_observe(struct footprint *footprint, uint64_t own_bytes, uint64_t now_ns);

/* Whatever it has above `normal_bytes` is a leak from now on, however it came. */
void footprint_call_leak(struct footprint *footprint, uint64_t normal_bytes);

/* How much of it is a leak. */
uint64_t footprint_leaked_bytes(const struct footprint *footprint);
