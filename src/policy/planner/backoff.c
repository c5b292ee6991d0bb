#include "policy/planner/backoff.h"

void backoff_record(struct backoff *backoff, enum backoff_loss loss, uint64_t now_ns)
{
    uint64_t delay_ns = 0;

    switch (loss) {
    case BACKOFF_FAILED_TO_START:
        delay_ns = units_min(backoff->delay_ns, BACKOFF_START_MAX_NS);
        break;
    case BACKOFF_CRASHED:
        delay_ns = units_min(backoff->delay_ns, BACKOFF_CRASH_MAX_NS);
        break;
    case BACKOFF_CRASHED_PROVEN:
        break;
    }
    backoff->not_before_ns = now_ns + delay_ns;
    backoff->delay_ns = units_max(2 * delay_ns, BACKOFF_FIRST_NS);
}
