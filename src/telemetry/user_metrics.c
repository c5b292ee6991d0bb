#include "telemetry/user_metrics.h"

#include "base/alloc.h"
#include "base/log.h"
#include "base/units.h"
#include "telemetry/exposition.h"

#include <math.h>
#include <stdlib.h>

/* A gauge's series is a JSON object with one value for each replica, whose key is the bytes of the
 * replica's number. Any other series is an array of totals. */
#define REPLICA_KEY(replica) (const char *)&(replica), sizeof(replica)

enum { TEXT_BYTES_MAX = 1024, BOUNDS_MAX = 128, WARNINGS_MAX = 10 };

static const char *text_of(json_t *metric, const char *key)
{
    json_t *text = json_object_get(metric, key);
    return json_is_string(text) && json_string_length(text) <= TEXT_BYTES_MAX
               ? json_string_value(text)
               : "";
}

static bool is_kind(json_t *metric, const char *kind)
{
    return !strcmp(text_of(metric, "kind"), kind);
}

/* Returns the set of apps that have recorded a series. */
static json_t *apps_of(json_t *metric, struct bytes labels)
{
    return json_object_getn(json_object_get(metric, "apps"), labels.data, labels.size);
}

/* ---- Recording. Each `const char *` result is NULL, or the reason for a drop. ---- */

/* Returns whether a histogram's NAME_bucket, _count or _sum would collide with another metric. */
static bool clashes(json_t *by_name, const char *name, bool is_histogram)
{
    static const char *const suffixes[] = {"_bucket", "_count", "_sum"};
    const char *last = strrchr(name, '_');
    bool found = false;

    for (size_t i = 0; i < COUNT_OF(suffixes); i++) {
        char *longer = alloc_format("%s%s", name, suffixes[i]);
        found |= is_histogram && json_object_get(by_name, longer);
        found |= last && !strcmp(last, suffixes[i]) &&
                 is_kind(json_object_getn(by_name, name, (size_t)(last - name)), "histogram");
        free(longer);
    }
    return found;
}

static bool has_rising_bounds(json_t *message)
{
    json_t *bounds = json_object_get(message, "bounds"), *bound;
    double last = -INFINITY;
    size_t index;

    json_array_foreach (bounds, index, bound) {
        if (!json_is_number(bound) || json_number_value(bound) <= last)
            return false;
        last = json_number_value(bound);
    }
    return json_is_array(bounds) && index <= BOUNDS_MAX;
}

static const char *declare(struct user_metrics *metrics, const char *name, json_t *message)
{
    json_t *known = json_object_get(metrics->by_name, name);
    bool is_histogram = is_kind(message, "histogram");
    json_t *bounds = is_histogram ? json_object_get(message, "bounds") : NULL;

    if (known && !is_kind(known, text_of(message, "kind")))
        return "a metric of another kind has that name";
    if (known && is_histogram && !json_equal(json_object_get(known, "bounds"), bounds))
        return "it was first recorded with other buckets. Give it a new name";
    if (known)
        return NULL;
    if (!exposition_is_name(name, true) ||
        !(is_histogram ? has_rising_bounds(message)
                       : is_kind(message, "counter") || is_kind(message, "gauge")))
        return "it is malformed";
    if (!strncmp(name, "hotdesk_", strlen("hotdesk_")))
        return "names that begin with hotdesk_ are the server's own";
    if (clashes(metrics->by_name, name, is_histogram))
        return "a histogram's _bucket, _count or _sum would share a name with another metric";
    if (json_object_size(metrics->by_name) == USER_METRICS_MAX)
        return "the server has 1,000 metrics already";
    json_object_set_new(metrics->by_name, name,
                        json_pack("{ss ss ss sO* s{} s{}}", "kind", text_of(message, "kind"),
                                  "help", text_of(message, "help"), "merge",
                                  text_of(message, "merge"), "bounds", bounds, "series", "apps"));
    return NULL;
}

static const char *write_labels(struct buffer *text, json_t *metric, json_t *labels)
{
    const char *name, *last = "";
    json_t *value;

    json_object_foreach (labels, name, value) {
        if (!exposition_is_name(name, false) || !strncmp(name, "__", 2) || !json_is_string(value) ||
            (!strcmp(name, "le") && is_kind(metric, "histogram")))
            return "Prometheus does not allow the name of one of its labels";
        if (strcmp(last, name) > 0) /* Unsorted labels could name one series in two ways. */
            return "its labels are not sorted";
        last = name;
        if (json_string_length(value)) /* An empty label is the same as none. */
            exposition_add_label(text, name, json_string_value(value));
    }
    return buffer_size(text) > USER_METRICS_LABEL_BYTES_MAX ? "its labels take more than 2 KiB"
                                                            : NULL;
}

static const char *record(struct user_metrics *metrics, json_t *metric, struct bytes labels,
                          json_t *values, uint64_t replica)
{
    json_t *all_series = json_object_get(metric, "series");
    json_t *series = json_object_getn(all_series, labels.data, labels.size);
    bool is_gauge = is_kind(metric, "gauge");
    size_t count =
        is_kind(metric, "histogram") ? json_array_size(json_object_get(metric, "bounds")) + 2 : 1;

    if (!series) {
        if (json_object_size(all_series) == USER_METRICS_SERIES_MAX)
            return "it has 1,000 series already. Keep ids and the like out of its labels";
        if (metrics->value_count + count > USER_METRICS_VALUES_MAX)
            return "all metrics together have 100,000 samples already";
        series = is_gauge ? json_object() : json_array();
        for (size_t i = 0; !is_gauge && i < count; i++)
            json_array_append_new(series, json_real(0));
        json_object_setn_new_nocheck(all_series, labels.data, labels.size, series);
        json_object_setn_new_nocheck(json_object_get(metric, "apps"), labels.data, labels.size,
                                     json_object());
        metrics->value_count += count;
    }
    if (is_gauge)
        json_object_setn_new_nocheck(series, REPLICA_KEY(replica),
                                     json_real(json_number_value(json_array_get(values, 0))));
    for (size_t i = 0; !is_gauge && i < count; i++) {
        json_t *total = json_array_get(series, i);
        json_real_set(total, json_real_value(total) + json_number_value(json_array_get(values, i)));
    }
    return NULL;
}

static void warn(struct user_metrics *metrics, const char *label, const char *name, const char *why)
{
    if (json_object_size(metrics->warned) == WARNINGS_MAX || json_object_get(metrics->warned, name))
        return;
    json_object_set_new(metrics->warned, name, json_true());
    log_warning("%s records the metric %s, and that is dropped: %s", label, name, why);
}

void user_metrics_on_message(struct user_metrics *metrics, json_t *message, uint64_t replica,
                             const char *app, const char *label)
{
    const char *name = text_of(message, "name");
    json_t *rows = json_object_get(message, "series"), *row;
    struct buffer labels = {0};
    size_t index;

    metrics->dropped += (uint32_t)json_integer_value(json_object_get(message, "dropped"));
    if (!json_array_size(rows))
        return;
    if (!metrics->by_name) {
        metrics->by_name = json_object();
        metrics->warned = json_object();
    }

    const char *refusal = declare(metrics, name, message);
    json_t *metric = json_object_get(metrics->by_name, name);
    json_array_foreach (rows, index, row) {
        buffer_clear(&labels);
        const char *why = refusal ? refusal : write_labels(&labels, metric, json_array_get(row, 0));
        if (!why)
            why = record(metrics, metric, buffer_bytes(&labels), json_array_get(row, 1), replica);
        if (why) {
            metrics->dropped++;
            warn(metrics, label, name, why);
        } else {
            json_object_set_new(apps_of(metric, buffer_bytes(&labels)), app, json_true());
        }
    }
    buffer_fini(&labels);
}

void user_metrics_remove_replica(struct user_metrics *metrics, uint64_t replica)
{
    const char *name, *labels;
    json_t *metric, *series;
    void *next;

    json_object_foreach (metrics->by_name, name, metric) {
        json_t *all_series = is_kind(metric, "gauge") ? json_object_get(metric, "series") : NULL;
        json_object_foreach_safe (all_series, next, labels, series) {
            if (!json_object_deln(series, REPLICA_KEY(replica)) && !json_object_size(series)) {
                json_object_del(json_object_get(metric, "apps"), labels);
                json_object_del(all_series, labels);
                metrics->value_count--;
            }
        }
    }
}

/* ---- Writing ---- */

static double merge_gauge(json_t *series, const char *how)
{
    double merged = NAN; /* fmin() and fmax() ignore NaN. */
    const char *replica;
    json_t *each;

    json_object_foreach (series, replica, each) {
        double value = json_real_value(each);
        if (!strcmp(how, "min"))
            merged = fmin(merged, value);
        else if (!strcmp(how, "max"))
            merged = fmax(merged, value);
        else
            merged = isnan(merged) ? value : merged + value;
    }
    return merged;
}

static void write_histogram(struct buffer *out, const char *name, struct bytes labels,
                            json_t *bounds, json_t *values)
{
    double count = 0;
    size_t index;
    json_t *bound;

    json_array_foreach (bounds, index, bound) {
        count += json_real_value(json_array_get(values, index));
        exposition_add_bucket(out, name, labels, json_number_value(bound), count);
    }
    exposition_end_histogram(out, name, labels,
                             count + json_real_value(json_array_get(values, index)),
                             json_real_value(json_array_get(values, index + 1)));
}

static void write_series(struct buffer *out, const char *name, json_t *metric, struct bytes labels,
                         json_t *series)
{
    if (is_kind(metric, "histogram"))
        write_histogram(out, name, labels, json_object_get(metric, "bounds"), series);
    else if (is_kind(metric, "gauge"))
        exposition_add_value(out, name, labels, merge_gauge(series, text_of(metric, "merge")));
    else
        exposition_add_value(out, name, labels, json_real_value(json_array_get(series, 0)));
}

void user_metrics_write(const struct user_metrics *metrics, struct bytes app, struct buffer *out)
{
    const char *name, *labels;
    json_t *metric, *series;

    json_object_foreach (metrics->by_name, name, metric) {
        const char *help = text_of(metric, "help");
        size_t written = 0;
        json_object_foreach (json_object_get(metric, "series"), labels, series) {
            if (app.size &&
                !json_object_getn(apps_of(metric, bytes_from(labels)), app.data, app.size))
                continue;
            if (!written++)
                exposition_add_head(out, name, text_of(metric, "kind"), *help ? help : name);
            write_series(out, name, metric, bytes_from(labels), series);
        }
    }
}

void user_metrics_fini(struct user_metrics *metrics)
{
    json_decref(metrics->by_name);
    json_decref(metrics->warned);
}
