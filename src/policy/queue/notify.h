/* Which sleeping consumer to notify of a waiting request. Pure.
 *
 * The least busy consumer goes first, so an idle one always does. Among equals it is the most
 * recently used: its caches are warm, and the others stay idle long enough to be scaled down. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A consumer that takes longer to respond is blocked in user code, so another is notified. */
#define NOTIFY_TIMEOUT_NS 1000000

/* An idle consumer gets longer: it is probably waiting for a core, and is still the best choice. */
#define NOTIFY_IDLE_TIMEOUT_NS 20000000

struct sleeper {
    uint32_t lanes; /* A bit for each lane in which it has a free slot. */
    uint32_t running;
    uint64_t used_ns;
};

/* A bit for each lane that has a request on offer. */
struct notify_offers {
    uint32_t lanes;
    uint32_t alone; /* The lanes whose first request must run alone. */
};

static inline bool notify_can_help(const struct sleeper *sleeper, struct notify_offers offers)
{
    return sleeper->lanes & offers.lanes & ~(sleeper->running ? offers.alone : 0);
}

static inline bool notify_prefers(const struct sleeper *this, const struct sleeper *that)
{
    if (this->running != that->running)
        return this->running < that->running;
    return this->used_ns > that->used_ns;
}
