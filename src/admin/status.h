/* Builds /status, which `hotdesk status --json` prints. docs/serving.md lists the fields. */
#pragma once

#include "rollout/rollout.h"

json_t *status_describe(const struct rollout *rollout);

/* Returns a replica's state as users see it: "starting", "awake", "parked" or "draining". */
const char *status_name_state(enum plan_state state);
