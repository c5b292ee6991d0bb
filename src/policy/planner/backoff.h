/* Restart pacing for one deployment. Pure: the caller supplies the time.
 *
 * The first lost replica is replaced at once. The delay then doubles with each loss, until a
 * replica proves healthy. A model that cannot load is retried rarely, so that it does not
 * monopolise the machine. A model that loads and then crashes is retried soon, because the cause
 * may be one client's input, which must not keep the others waiting. Zeroed means "no losses". */
#pragma once

#include "base/units.h"

#define BACKOFF_FIRST_NS MS(100)
#define BACKOFF_CRASH_MAX_NS SECONDS(2)
#define BACKOFF_START_MAX_NS SECONDS(30)

/* A replica has proved healthy once it answers a request, or stays awake this long. */
#define BACKOFF_PROVEN_NS SECONDS(10)

enum backoff_loss { BACKOFF_FAILED_TO_START, BACKOFF_CRASHED, BACKOFF_CRASHED_PROVEN };

struct backoff {
    uint64_t delay_ns; /* The delay after the next loss. */
    uint64_t not_before_ns;
};

static inline void backoff_record(struct backoff *backoff, enum backoff_loss loss, uint64_t now_ns)
{
    static const uint64_t max_ns[] = {[BACKOFF_FAILED_TO_START] = BACKOFF_START_MAX_NS,
                                      [BACKOFF_CRASHED] = BACKOFF_CRASH_MAX_NS,
                                      [BACKOFF_CRASHED_PROVEN] = 0};
    uint64_t delay_ns = units_min(backoff->delay_ns, max_ns[loss]);

    backoff->not_before_ns = now_ns + delay_ns;
    backoff->delay_ns = units_max(2 * delay_ns, BACKOFF_FIRST_NS);
}
