/* What `tune` found, for people to read: a table, the lines to paste, and whether a GPU pays. */
#pragma once

#include "cli/bench/tuning.h"

#include <jansson.h>

/* What was seen in a trial besides its rate. */
struct tune_report_row {
    double alone_s, p99_s; /* The median of one client, and the tail of many. */
    double batch_rows;     /* The mean; 0 if nothing batches. */
    double gpu_share;      /* That each replica was given; 0 if that was left alone. */
    char *failure;         /* Why it has no rate, or NULL. Owned. */
};

struct tune_report {
    struct tuning tuning;
    struct tune_report_row rows[TUNING_TRIALS_MAX];
    size_t gpu_count; /* On the machine. */
    bool is_out_of_time;
};

/* At least one trial must have worked. */
void tune_report_print(const struct tune_report *report);
json_t *tune_report_describe(const struct tune_report *report);
