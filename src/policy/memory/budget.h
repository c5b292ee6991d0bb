/* The host memory that hotdesk may use, as surveys of the machine show it. Pure. Zeroed means "not
 * yet surveyed".
 *
 * A survey takes for another program's whatever is in use and in none of our processes. But it is
 * not of one instant, and the pages of a process that is exiting are in no process. So each survey
 * gives a range, and the budget rises at once but falls only when several surveys agree. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct budget {
    uint64_t bytes;
    bool is_known;

    /* The latest surveys that all showed less: how many, since when, and the most of any. */
    unsigned lower_count;
    uint64_t lower_since_ns, lower_bytes;
};

struct budget_reading {
    uint64_t least_bytes, most_bytes;
    bool saw_exit; /* A process of ours was giving back its memory, so both may be too low. */
};

/* Returns whether a fall is in doubt, and calls for another survey. */
bool budget_record(struct budget *budget, struct budget_reading reading, uint64_t now_ns);
