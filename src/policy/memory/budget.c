#include "policy/memory/budget.h"

#include "base/units.h"

enum { FALL_SCANS = 3 };
#define FALL_NS SECONDS(2)

/* Free memory fluctuates, so a fall below 1/NOTABLE_PARTS of the budget causes no extra scan. */
enum { NOTABLE_PARTS = 100 };

bool budget_record(struct budget *budget, struct budget_reading reading, uint64_t now_ns)
{
    budget->bytes =
        budget->is_known ? units_max(budget->bytes, reading.least_bytes) : reading.most_bytes;
    budget->is_known = true;

    if (reading.most_bytes >= budget->bytes) {
        budget->lower_count = 0;
    } else if (!reading.saw_exit) {
        if (!budget->lower_count++) {
            budget->lower_since_ns = now_ns;
            budget->lower_bytes = 0;
        }
        budget->lower_bytes = units_max(budget->lower_bytes, reading.most_bytes);
        if (budget->lower_count >= FALL_SCANS && now_ns >= budget->lower_since_ns + FALL_NS) {
            budget->bytes = budget->lower_bytes;
            budget->lower_count = 0;
        }
    }
    return units_less(budget->bytes, reading.most_bytes) > budget->bytes / NOTABLE_PARTS;
}
