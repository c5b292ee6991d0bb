/* The metrics that users' code records (python/hotdesk/worker/replica/metrics.py), merged across
 * replicas.
 *
 * A replica sends a "metric" message for each metric that has changed: its "name", "help", "kind",
 * "bounds" or "merge", and "series", each a pair of labels and values. A counter's value is an
 * increase, and so are a histogram's: each bucket's count, then the sum. Those totals last as long
 * as the server. A gauge's value belongs to the replica, and is removed when the replica exits.
 *
 * Whatever would make /metrics invalid, or exceed a limit, is dropped and counted. Zeroed means
 * empty. */
#pragma once

#include "base/buffer.h"

#include <jansson.h>

enum {
    USER_METRICS_MAX = 1000,
    USER_METRICS_SERIES_MAX = 1000,      /* Per metric. */
    USER_METRICS_VALUES_MAX = 100000,    /* In all, counting each bucket of a histogram. */
    USER_METRICS_LABEL_BYTES_MAX = 2048, /* Per series. */
};

struct user_metrics {
    json_t *by_name; /* Each metric's first message, with "series" and "apps" keyed by labels. */
    size_t value_count;
    uint64_t dropped;
    json_t *warned; /* The set of metrics for which a drop has been logged. */
};

void user_metrics_fini(struct user_metrics *metrics);

/* Records a "metric" message from replica number `replica`. `label` names its deployment. */
void user_metrics_on_message(struct user_metrics *metrics, json_t *message, uint64_t replica,
                             const char *app, const char *label);

/* Removes a replica's gauges. Linear in the number of all gauges' series. */
void user_metrics_remove_replica(struct user_metrics *metrics, uint64_t replica);

/* Writes the series that `app` has recorded, or all of them if `app` is empty. If two apps record
 * the same series, both show the sum. */
void user_metrics_write(const struct user_metrics *metrics, struct bytes app, struct buffer *out);
