/* Prints what `hotdesk tune` found: a table, the settings to paste, and whether a GPU pays. At
 * least one trial must have worked. */
#pragma once

#include "cli/bench/tuning.h"

#include <jansson.h>

void tune_report_print(const struct tuning *tuning);
json_t *tune_report_describe(const struct tuning *tuning);
