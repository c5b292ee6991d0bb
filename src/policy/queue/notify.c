#include "policy/queue/notify.h"

bool notify_can_help(const struct sleeper *sleeper, struct notify_offers offers)
{
    return sleeper->lanes & offers.lanes & ~(sleeper->running ? offers.alone : 0);
}

bool notify_prefers(const struct sleeper *this, const struct sleeper *that)
{
    if (this->running != that->running)
        return this->running < that->running;
    return this->used_ns > that->used_ns;
}
