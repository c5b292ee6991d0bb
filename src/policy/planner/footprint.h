/* One replica's host memory over its life. Pure. Zeroed means "not yet seen".
 *
 * What a request takes while it runs is scratch. What outlasts the request is kept, and only kept
 * memory comes free if the replica is replaced. Any copy of the replica would grow as it does under
 * its first requests, so that counts towards what its deployment needs. Growth that goes on,
 * request after request, may be a leak or the app's data, and counts only against this replica. */
#pragma once

#include "base/units.h"

#include <stdbool.h>
#include <stdint.h>

/* A stream or a background task may never end, so memory that is held this long is kept. */
#define FOOTPRINT_SCRATCH_MAX_NS SECONDS(60)

struct footprint {
    /* Yours. */
    uint64_t started, answered; /* Requests. */
    uint64_t busy_since_ns;     /* When the oldest work that it is running began, or 0. */
    uint64_t loaded_bytes;      /* What it had to itself once it had loaded. */
    bool was_seen_late;         /* So that figure may include what a request took, and can fall. */
    bool is_first;              /* Its deployment had not been measured before it. */

    uint64_t own_bytes;    /* What it shares with no other process. */
    uint64_t kept_bytes;   /* That, less scratch. */
    uint64_t normal_bytes; /* That, less leaks. */
    bool is_seen;          /* footprint_observe() has been called, */
    uint64_t seen_ns;      /* first at this time. */
    bool is_warm;          /* It has been seen after real work. */
    uint64_t rose_ns;      /* When `own_bytes` last rose by a mebibyte, or 0. */
    uint64_t grew_ns;      /* When `kept_bytes` last passed its record by a mebibyte, or 0. */
    bool is_too_large;     /* It has been stopped for outgrowing the budget. */

    /* See admission.h. */
    bool is_admitted, is_paused;
    bool is_unreserved; /* The plan keeps no room for it to grow into. */

    /* See culprit.h. */
    uint64_t recent_bytes; /* Its part of the latest growth of all replicas. */
    uint64_t calm_bytes;   /* What it kept when memory was last sufficient. */

    /* Private. */
    uint64_t observed_ns, first_started_ns;
    uint64_t record_bytes;               /* As of `grew_ns`. */
    uint64_t low_bytes;                  /* The least since `rose_ns`. */
    uint64_t warm_bytes;                 /* The least since it was warm. */
    uint64_t pending_bytes, pending_ns;  /* Kept, if it outlasts the work that ran then. */
    uint64_t risen_bytes, risen_started; /* As of the last rise in `kept_bytes`. */
    unsigned rises;
};

/* A rough figure, for a replica that is loading or has yet to be measured. */
void footprint_observe_rough(struct footprint *footprint, uint64_t own_bytes, uint64_t now_ns);

void footprint_observe(struct footprint *footprint, uint64_t own_bytes, uint64_t now_ns);

/* How much more it keeps than after its first real work. */
uint64_t footprint_grown_bytes(const struct footprint *footprint);

/* How much of what it keeps came once its growth had gone on and on. */
uint64_t footprint_leaked_bytes(const struct footprint *footprint);

bool footprint_rose_within(const struct footprint *footprint, uint64_t span_ns, uint64_t now_ns);
