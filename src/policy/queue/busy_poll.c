#include "policy/queue/busy_poll.h"

/* This many successful polls make up for one that found nothing. */
enum { REPAYING_STREAK = 64 };

static uint64_t streak_needed(const struct busy_poll *poll)
{
    return (uint64_t)BUSY_POLL_STREAK_MIN << poll->doublings;
}

static void end_streak(struct busy_poll *poll)
{
    if (poll->streak >= streak_needed(poll) + REPAYING_STREAK)
        poll->doublings /= 2;
    else if (poll->streak >= streak_needed(poll) && poll->doublings < BUSY_POLL_DOUBLINGS_MAX)
        poll->doublings++;
    poll->streak = 0;
}

bool busy_poll_is_wanted(struct busy_poll *poll, uint32_t unfinished, uint64_t now_ns)
{
    bool has_changed = unfinished != poll->unfinished;

    if (unfinished > 1 || now_ns - poll->changed_ns > BUSY_POLL_NS)
        end_streak(poll);
    else
        poll->streak += has_changed;
    if (has_changed)
        poll->changed_ns = now_ns;
    poll->unfinished = unfinished;
    return poll->streak >= streak_needed(poll);
}
