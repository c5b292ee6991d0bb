#include "policy/queue/busy_poll.h"

/* This many waits that were cut short make up for one in vain. */
enum { REPAYING_STREAK = 64 };

static uint64_t streak_needed(const struct busy_poll *spin)
{
    return (uint64_t)BUSY_POLL_STREAK_MIN << spin->doubt;
}

static void end_streak(struct busy_poll *spin)
{
    if (spin->streak >= streak_needed(spin) + REPAYING_STREAK)
        spin->doubt /= 2;
    else if (spin->streak >= streak_needed(spin) && spin->doubt < BUSY_POLL_DOUBLINGS_MAX)
        spin->doubt++;
    spin->streak = 0;
}

bool busy_poll_is_wanted(struct busy_poll *spin, uint32_t unfinished, uint64_t now_ns)
{
    bool has_changed = unfinished != spin->unfinished;

    if (unfinished > 1 || now_ns - spin->changed_ns > BUSY_POLL_NS)
        end_streak(spin);
    else
        spin->streak += has_changed;
    if (has_changed)
        spin->changed_ns = now_ns;
    spin->unfinished = unfinished;
    return spin->streak >= streak_needed(spin);
}
