/* Prints the result of `hotdesk simulate`, as tables or as JSON. */
#pragma once

#include "cli/simulate/capacity_plan.h"

#include <jansson.h>

struct capacity_report {
    bool as_json, shows_events;
    json_t *events; /* Collected for the JSON. The caller releases them. */
};

/* With `shows_events`, subscribes to the events of `setup`. As text, each is printed at once. */
void capacity_report_init(struct capacity_report *report, struct replay_setup *setup);

void capacity_report_print(const struct capacity_report *report, const struct capacity_plan *plan);
