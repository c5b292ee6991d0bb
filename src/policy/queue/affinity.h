/* Which consumers may claim a request that has an affinity key, such as a model's name. Pure.
 *
 * Each consumer is assumed to cache the last few keys that it has served, and a request is reserved
 * for those that cache its key. A new key goes to the idle consumer with the least to lose. The
 * reservation widens in two steps: to idle consumers, once a key's requests have waited
 * AFFINITY_WAIT_IDLE_NS in sum, which a hot key's soon do; and to all, once one request has waited
 * AFFINITY_WAIT_MAX_NS. Busy consumers come last, since a load would slow a full machine
 * further. */
#pragma once

#include "base/units.h"

#include <stdbool.h>
#include <stddef.h>

enum { AFFINITY_KEYS_MAX = 256 };

#define AFFINITY_WAIT_IDLE_NS MS(200)
#define AFFINITY_WAIT_MAX_NS SECONDS(2)

/* The keys that one consumer has served. Zeroed means none. */
struct affinity_cache {
    uint32_t count;
    uint64_t keys[AFFINITY_KEYS_MAX]; /* The most recent is first. */
    uint64_t used_ns;
};

struct affinity_consumer {
    struct affinity_cache *cache;
    uint64_t bit; /* The consumer's bit in `excluded`. Several may share one bit. */
    bool is_idle;
};

struct affinity_consumers {
    const struct affinity_consumer *items;
    size_t count;
    uint32_t keys_max; /* The size of each cache, from 1 to AFFINITY_KEYS_MAX. */
};

struct affinity_waiter {
    uint64_t key, waited_ns;
    uint64_t excluded; /* The result: the consumers that may not claim it now, or 0. */
};

/* Records that a consumer has claimed a request with this key. */
void affinity_record(struct affinity_cache *cache, uint64_t key, uint32_t keys_max,
                     uint64_t now_ns);

/* Sets each `excluded`, and records a new key at its consumer. Quadratic in the number of keys. */
void affinity_assign(struct affinity_waiter *waiters, size_t count,
                     struct affinity_consumers consumers, uint64_t now_ns);
