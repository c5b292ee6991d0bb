/* The server as /status and `hotdesk status --json` show it. docs/serving.md lists the fields. */
#pragma once

#include "policy/planner/plan.h"

#include <jansson.h>

struct server;

json_t *status_describe(struct server *server);

/* What users call it: "starting", "awake", "parked" or "draining". */
const char *status_name_state(enum plan_state state);
