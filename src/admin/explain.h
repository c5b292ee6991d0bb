/* Builds /explain, which `hotdesk explain --json` prints: where each deployment's time has gone
 * lately, and the findings. docs/explain.md lists the fields. */
#pragma once

#include <jansson.h>
#include <stdint.h>

struct deployments;

/* Returns /explain for the last `window_ns`, which is from a second to METER_WINDOW_MAX_NS. */
json_t *explain_describe(struct deployments *deployments, uint64_t window_ns);
