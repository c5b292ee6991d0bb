/* The metrics that users' code records (python/hotdesk/worker/replica/metrics.py), merged across
 * replicas.
 *
 * A replica sends a "metric" message for each that has changed: its "name", "help", "kind",
 * "bounds" or "merge", and "series", each a pair of labels and values. A counter's one value is an
 * increase, and so are a histogram's: each bucket's count, then the sum. These last as long as the
 * server. A gauge's value is the replica's own, and goes with it.
 *
 * Whatever would make the exposition invalid, or pass a limit, is dropped and counted. Zeroed means
 * empty. */
#pragma once

#include "base/buffer.h"

#include <jansson.h>

enum {
    USER_METRICS_MAX = 1000,
    USER_METRICS_SERIES_MAX = 1000,      /* Of one metric. */
    USER_METRICS_VALUES_MAX = 100000,    /* Of all: a histogram's series has one for each bucket. */
    USER_METRICS_LABEL_BYTES_MAX = 2048, /* Of one series. */
};

struct user_metrics {
    json_t *by_name; /* Each is as its first message, but has "series" by their labels. */
    size_t value_count;
    uint64_t dropped;
    json_t *warned; /* The names of those whose dropping has been logged. */
};

void user_metrics_fini(struct user_metrics *metrics);

/* `replica` is the sender's number, and `label` its deployment's, for warnings. */
void user_metrics_on_message(struct user_metrics *metrics, json_t *message, uint64_t replica,
                             const char *app, const char *label);

/* Removes a replica's gauges. Linear in the number of all gauges' series. */
void user_metrics_remove_replica(struct user_metrics *metrics, uint64_t replica);

/* All series, or unless `app` is empty those that a replica of that app has recorded. Where two
 * apps record the same one, both show the sum. */
void user_metrics_write(const struct user_metrics *metrics, struct bytes app, struct buffer *out);
