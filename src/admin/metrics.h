/* Writes /metrics: the server's own metrics, and then the users'. docs/metrics.md lists them.
 *
 * None of our labels takes its value from a request, so the spec bounds the number of series. */
#pragma once

#include "base/buffer.h"

struct deployments;

void metrics_write(struct deployments *deployments, struct buffer *out);
