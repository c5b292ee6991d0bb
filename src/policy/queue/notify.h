/* Which sleeping replica to wake for a waiting request. Pure.
 *
 * The least busy goes first, so an idle one always does. Among equals it is the most recently
 * used, whose caches are warm, which also leaves the others idle long enough to be released. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A replica that has not got up this long after a wake is blocked in user code: wake another. */
#define NOTIFY_TIMEOUT_NS 1000000

/* One with nothing running is more likely waiting for a core, and is still the better choice. */
#define NOTIFY_IDLE_TIMEOUT_NS 20000000

struct sleeper {
    uint32_t lanes; /* A bit for each in which it has a free slot. */
    uint32_t running;
    uint64_t used_ns;
};

/* A bit for each lane that has a request on offer. */
struct notify_offers {
    uint32_t lanes;
    uint32_t alone; /* Those whose first request must have a replica to itself. */
};

bool notify_can_help(const struct sleeper *sleeper, struct notify_offers offers);
bool notify_prefers(const struct sleeper *this, const struct sleeper *that);
