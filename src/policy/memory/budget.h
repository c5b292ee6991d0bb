/* The host memory that hotdesk may use, estimated from scans of the machine. Pure. Zeroed means
 * "not yet scanned".
 *
 * A scan attributes to other programs whatever is in use outside our processes. But a scan is not
 * instantaneous, and the pages of an exiting process belong to no process. So each scan gives a
 * range, and the budget rises at once but falls only when several scans agree. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct budget {
    uint64_t bytes;
    bool is_known;

    /* The latest scans that all showed less: how many, since when, and their maximum. */
    unsigned lower_count;
    uint64_t lower_since_ns, lower_bytes;
};

struct budget_reading {
    uint64_t least_bytes, most_bytes;
    bool saw_exit; /* One of our processes was exiting, so both figures may be too low. */
};

/* Records a scan. Returns whether another is needed, to confirm a fall. */
bool budget_record(struct budget *budget, struct budget_reading reading, uint64_t now_ns);
