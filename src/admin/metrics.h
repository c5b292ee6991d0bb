/* What /metrics shows: the server's own metrics, and then users'. docs/metrics.md lists them.
 *
 * No label of ours takes its value from a request, so their number is bounded by the spec. */
#pragma once

#include "base/buffer.h"

struct deployments;

void metrics_write(struct deployments *deployments, struct buffer *out);
