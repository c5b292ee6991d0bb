/* A JSON array of replicas' messages about metrics, batches and blocked loops. Whatever it is,
 * /metrics stays a page that Prometheus takes, and its count of values stays right. */
#include "base/alloc.h"
#include "core/metering.h"
#include "fuzz.h"
#include "telemetry/batches.h"
#include "telemetry/user_metrics.h"

#include <stdlib.h>

#define NAME "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_:"

enum { REPLICAS = 2 };

bool fuzz_wants_json = true;

static void add_once(json_t *set, const char *key, size_t size, json_t *value)
{
    assert(!json_object_getn(set, key, size));
    json_object_setn_new(set, key, size, value);
}

static size_t measure_name(const char *text)
{
    assert(strspn(text, NAME) && (*text < '0' || *text > '9'));
    return strspn(text, NAME);
}

/* Reads {name="value",...} into `labels`, and returns what follows. */
static const char *read_labels(const char *text, json_t *labels)
{
    while (*text == '{' || *text == ',') {
        const char *name = text + 1, *value = name + measure_name(name) + 2;
        assert(value[-2] == '=' && value[-1] == '"');
        for (text = value; *text != '"'; text += 1 + (*text == '\\'))
            assert(*text && (*text != '\\' || (text[1] && strchr("n\"\\", text[1]))));
        add_once(labels, name, measure_name(name), json_stringn(value, (size_t)(text++ - value)));
        assert(*text == ',' || *text == '}');
    }
    return text + (*text == '}');
}

/* Prometheus tells series apart by their labels, in whatever order those come. */
static void check_sample(const char *line, json_t *seen)
{
    json_t *labels = json_pack("{ss#}", "", line, (int)measure_name(line));
    const char *value = read_labels(line + measure_name(line), labels);
    char *end, *series = json_dumps(labels, JSON_SORT_KEYS);

    (void)strtod(value, &end);
    assert(*value == ' ' && end > value && !*end);
    add_once(seen, series, strlen(series), labels);
    free(series);
}

static bool check_page(const struct user_metrics *metrics)
{
    struct buffer page = {0};
    json_t *seen = json_object();

    user_metrics_write(metrics, BYTES(""), &page);
    assert(fuzz_is_utf8(buffer_bytes(&page)));
    for (struct bytes rest = buffer_bytes(&page); rest.size;) {
        struct bytes taken = fuzz_take_until(&rest, '\n');
        char *line = alloc_format("%.*s", BYTES_ARGS(taken));
        if (!strncmp(line, "# TYPE ", 7) || !strncmp(line, "# HELP ", 7))
            add_once(seen, line, 7 + measure_name(line + 7), json_true());
        else
            check_sample(line, seen);
        free(line);
    }
    bool has_any = json_object_size(seen);
    json_decref(seen);
    buffer_fini(&page);
    return has_any;
}

/* Once every replica has gone, what is left is counters and histograms, whose series are arrays. */
static void check_value_count(const struct user_metrics *metrics)
{
    const char *name, *labels;
    json_t *metric, *series;
    size_t count = 0;

    json_object_foreach (metrics->by_name, name, metric) {
        json_object_foreach (json_object_get(metric, "series"), labels, series) {
            assert(json_is_array(series));
            count += json_array_size(series);
        }
    }
    assert(count == metrics->value_count);
}

static void check_batches(const struct batches *batches)
{
    json_t *described = batches_describe(batches), *stats;
    size_t index;

    assert(json_array_size(described) == batches->count);
    json_array_foreach (described, index, stats)
        assert(json_integer_value(json_object_get(stats, "rows")) >= 0);
    json_decref(described);
}

bool fuzz_one(struct bytes input)
{
    json_t *messages = json_loadb(input.data, input.size, 0, NULL), *message;
    struct metering *metering = alloc_zeroed(1, sizeof *metering);
    struct user_metrics metrics = {0};
    struct batches batches = {0};
    size_t index;

    /* Every handler gets every message, since a replica could send any body with any op. */
    json_array_foreach (messages, index, message) {
        user_metrics_on_message(&metrics, message, index % REPLICAS, "app", "app/Model");
        batches_on_message(&batches, message);
        metering_on_blocked(metering, message);
    }
    assert(metering->meter.open.blocked_ns <= index * METER_WINDOW_MAX_NS);
    json_decref(messages);

    bool has_any = check_page(&metrics) && batches.count && metering->blocked_at;
    for (uint64_t replica = 0; replica < REPLICAS; replica++)
        user_metrics_remove_replica(&metrics, replica);
    check_value_count(&metrics);
    check_batches(&batches);
    user_metrics_fini(&metrics);
    batches_fini(&batches);
    metering_fini(metering);
    free(metering);
    return has_any;
}
