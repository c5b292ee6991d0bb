/* Whether the core should poll instead of sleeping. Pure: the caller supplies the time.
 *
 * A lone client's request wakes the core twice, and waking a processor can take longer than the
 * request. So after a streak of requests that each began and ended within BUSY_POLL_NS, one at a
 * time, the core polls for that long for the next beginning or end. An idle server, a slow model
 * and a crowd of clients make no such streak. A spin that is in vain, as it is when others need the
 * processor, doubles the streak that it takes. Zeroed means "nothing seen". */
#pragma once

#include "base/units.h"

#include <stdbool.h>

#define BUSY_POLL_NS UINT64_C(200000)

enum { BUSY_POLL_STREAK_MIN = 16, BUSY_POLL_DOUBLINGS_MAX = 10 };

struct busy_poll {
    uint32_t unfinished;
    uint64_t changed_ns; /* When `unfinished` last did. */
    uint64_t streak;
    unsigned doubt; /* It takes a streak of BUSY_POLL_STREAK_MIN, doubled this often. */
};

/* Call it each time that the loop would sleep, with the number of requests in the server. */
bool busy_poll_is_wanted(struct busy_poll *spin, uint32_t unfinished, uint64_t now_ns);
