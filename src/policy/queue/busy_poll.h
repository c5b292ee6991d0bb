/* Whether the server's loop should poll instead of sleeping. Pure: the caller supplies the time.
 *
 * Each request of a lone client ends the loop's sleep twice, and that can take longer than the
 * request. So after a streak of requests that each began and ended within BUSY_POLL_NS, one at a
 * time, the loop polls for that long for the next. An idle server, a slow model and concurrent
 * clients make no such streak. A poll that finds nothing, as when other processes need the core,
 * doubles the streak that is required. Zeroed means "nothing seen". */
#pragma once

#include "base/units.h"

#include <stdbool.h>

#define BUSY_POLL_NS UINT64_C(200000)

enum { BUSY_POLL_STREAK_MIN = 16, BUSY_POLL_DOUBLINGS_MAX = 10 };

struct busy_poll {
    uint32_t unfinished;
    uint64_t changed_ns; /* When `unfinished` last changed. */
    uint64_t streak;
    unsigned doublings; /* The required streak is BUSY_POLL_STREAK_MIN doubled this often. */
};

/* Returns whether to poll. Call it before each sleep, with the number of requests in the server. */
bool busy_poll_is_wanted(struct busy_poll *poll, uint32_t unfinished, uint64_t now_ns);
