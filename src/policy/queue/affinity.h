/* Which replicas may take a request that has a key, such as the name of a model to load. Pure.
 *
 * A replica holds the last few keys that it has served. A request is kept for the replicas that
 * hold its key. A key that none holds goes to the idle replica that has least to lose. Affinity
 * gives way in two steps: to idle replicas, once a key's requests have together waited
 * AFFINITY_PATIENCE_NS, which a hot key's do at once; and to any, once one has waited
 * AFFINITY_WAIT_MAX_NS. Busy replicas come late because, on a full machine, a load would only slow
 * everyone further. */
#pragma once

#include "base/units.h"

#include <stdbool.h>
#include <stddef.h>

enum { AFFINITY_KEYS_MAX = 256 };

#define AFFINITY_PATIENCE_NS MS(200)
#define AFFINITY_WAIT_MAX_NS SECONDS(2)

/* Zeroed, it holds none. */
struct affinity_cache {
    uint32_t count;
    uint64_t keys[AFFINITY_KEYS_MAX]; /* The most recent is first. */
    uint64_t used_ns;
};

struct affinity_consumer {
    struct affinity_cache *held;
    uint64_t bit; /* Stands for it in `excluded`. Replicas that share one share their requests. */
    bool is_idle;
};

struct affinity_consumers {
    const struct affinity_consumer *items;
    size_t count;
    uint32_t keys_max; /* For each; from 1 to AFFINITY_KEYS_MAX. */
};

struct affinity_waiter {
    uint64_t key, waited_ns;
    uint64_t excluded; /* The answer: the replicas that may not take it now, or 0. */
};

/* A replica has taken a request with this key. */
void affinity_record(struct affinity_cache *held, uint64_t key, uint32_t keys_max, uint64_t now_ns);

/* A new key is noted at the replica that is chosen for it. Quadratic in the number of keys. */
void affinity_assign(struct affinity_waiter *waiters, size_t count,
                     struct affinity_consumers replicas, uint64_t now_ns);
