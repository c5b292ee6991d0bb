/* What `hotdesk simulate` prints of a sizing, as tables or as JSON. */
#pragma once

#include "cli/simulate/capacity_plan.h"

#include <jansson.h>

struct sizing_report {
    bool as_json, shows_events; /* Yours. */
    json_t *events;
};

/* Has `setup` tell the report of its events, if those are shown. As text, each is printed at once.
 */
void sizing_report_init(struct sizing_report *report, struct replay_setup *setup);
void sizing_report_fini(struct sizing_report *report);

void sizing_report_print(const struct sizing_report *report, const struct sizing *sizing);
