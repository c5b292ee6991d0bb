#include "policy/planner/backoff.h"

void backoff_record(struct backoff *backoff, enum backoff_loss loss, uint64_t now_ns)
{
    static const uint64_t max_ns[] = {[BACKOFF_FAILED_TO_START] = BACKOFF_START_MAX_NS,
                                      [BACKOFF_CRASHED] = BACKOFF_CRASH_MAX_NS,
                                      [BACKOFF_CRASHED_PROVEN] = 0};
    uint64_t delay_ns = units_min(backoff->delay_ns, max_ns[loss]);

    backoff->not_before_ns = now_ns + delay_ns;
    backoff->delay_ns = units_max(2 * delay_ns, BACKOFF_FIRST_NS);
}
