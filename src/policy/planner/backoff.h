/* Restart pacing for one deployment. Pure: the caller supplies the time.
 *
 * The first loss is replaced at once. After that the delay doubles with each, until a replica
 * proves itself. A model that cannot load is tried rarely, so that it does not monopolise the
 * machine. One that loads and then dies is tried soon, because the cause may be one client's input,
 * which must not keep the others waiting. Zeroed means "no losses". */
#pragma once

#include "base/units.h"

#define BACKOFF_FIRST_NS MS(100)
#define BACKOFF_CRASH_MAX_NS SECONDS(2)
#define BACKOFF_START_MAX_NS SECONDS(30)

/* A replica proves itself by answering a request, or by staying awake this long. */
#define BACKOFF_PROVEN_NS SECONDS(10)

enum backoff_loss { BACKOFF_FAILED_TO_START, BACKOFF_CRASHED, BACKOFF_CRASHED_PROVEN };

struct backoff {
    uint64_t delay_ns; /* For the next loss. */
    uint64_t not_before_ns;
};

void backoff_record(struct backoff *backoff, enum backoff_loss loss, uint64_t now_ns);
