/* What `hotdesk simulate` prints of a sizing, as tables or as JSON. */
#pragma once

#include "cli/simulate/capacity_plan.h"

#include <jansson.h>

struct capacity_report {
    bool as_json, shows_events; /* Yours. */
    json_t *events;
};

/* Has `setup` tell the report of its events, if those are shown. As text, each is printed at once.
 */
void capacity_report_init(struct capacity_report *report, struct replay_setup *setup);
void capacity_report_fini(struct capacity_report *report);

void capacity_report_print(const struct capacity_report *report, const struct capacity_plan *plan);
