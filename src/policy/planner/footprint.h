/* One replica's host memory over its life. Pure. Zeroed means "not yet seen".
 *
 * Memory that a request frees as it ends is "scratch". Memory that outlasts the request is "kept",
 * and only that is worth replacing a replica for. Growth under the first requests is normal: any
 * replica would do the same, so it counts towards the deployment's estimate. Growth that goes on,
 * request after request, is called a leak, though it may be the app's data. It counts only against
 * this replica. */
#pragma once

#include "base/units.h"

#include <stdbool.h>
#include <stdint.h>

/* A stream or a background task may never end, so memory that is held this long counts as kept. */
#define FOOTPRINT_SCRATCH_MAX_NS SECONDS(60)

#define FOOTPRINT_GROWING_NS SECONDS(1) /* A replica counts as growing this long after a rise. */

struct footprint_reading {
    uint64_t own_bytes, answered, busy_since_ns; /* As in struct footprint. */
};

struct footprint {
    /* Inputs, set by the event functions of plan.h. */
    uint64_t started, answered; /* Counts of requests. */
    uint64_t busy_since_ns;     /* When the oldest running work began, or 0. */
    uint64_t loaded_bytes;      /* Private memory just after loading. */
    bool was_seen_late;         /* `loaded_bytes` was read after a request began, so it may fall. */
    bool is_first;              /* The replica started before its deployment was measured. */

    uint64_t own_bytes;    /* Private memory now. */
    uint64_t kept_bytes;   /* `own_bytes` less what running requests will free. */
    uint64_t normal_bytes; /* `kept_bytes` less leaks. */
    bool is_seen;          /* footprint_observe() has been called. */
    uint64_t seen_ns;      /* When footprint_observe() was first called. */
    bool is_warm;          /* The replica has been measured after real work. */
    uint64_t rose_ns;      /* When `own_bytes` last rose by a mebibyte, or 0. */
    uint64_t grew_ns;      /* When `kept_bytes` last passed its record by a mebibyte, or 0. */
    bool is_too_large;     /* The replica has been stopped for outgrowing the budget. */

    /* Whether host memory lets the replica take requests. See admission.h. */
    bool is_admitted, is_paused;
    bool is_unreserved; /* The plan reserves only its present size, and no room to grow. */

    /* For finding the culprit of a shortage. See pressure.h. */
    uint64_t recent_bytes;   /* This replica's part of the recent growth of all replicas. */
    uint64_t baseline_bytes; /* `kept_bytes` when memory was last sufficient. */

    /* Private. */
    uint64_t first_started_ns;
    uint64_t record_bytes;               /* `kept_bytes` at `grew_ns`. */
    uint64_t low_bytes;                  /* The lowest `own_bytes` since `rose_ns`. */
    uint64_t warm_bytes;                 /* The lowest `own_bytes` since it was warm. */
    uint64_t pending_bytes, pending_ns;  /* Becomes `kept_bytes` if it outlasts its requests. */
    uint64_t risen_bytes, risen_started; /* `kept_bytes` and `started` at the last rise. */
    unsigned rises;
};

/* Records a rough figure, for a replica that is loading or has not been scanned yet. */
void footprint_observe_rough(struct footprint *footprint, uint64_t own_bytes, uint64_t now_ns);

void footprint_observe(struct footprint *footprint, uint64_t own_bytes, uint64_t now_ns);

/* Returns how much more the replica keeps than just after its first real work. */
uint64_t footprint_grown_bytes(const struct footprint *footprint);

/* Returns how much the replica has gained since its growth began to count as a leak. */
uint64_t footprint_leaked_bytes(const struct footprint *footprint);

bool footprint_rose_within(const struct footprint *footprint, uint64_t span_ns, uint64_t now_ns);
