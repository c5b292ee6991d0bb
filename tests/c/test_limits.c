/* The limits in docs/limits.md that a running server would take long to reach. */
#include "admin/history.h"
#include "base/alloc.h"
#include "check.h"
#include "core/deployments.h"
#include "telemetry/batches.h"
#include "telemetry/events.h"
#include "telemetry/user_metrics.h"

#include <stdlib.h>

static void record(struct user_metrics *metrics, int name, const char *label, size_t bound_count)
{
    json_t *bounds = json_array(), *values = json_pack("[i i]", 0, 0);

    for (size_t i = 0; i < bound_count; i++) {
        json_array_append_new(bounds, json_real((double)i));
        json_array_append_new(values, json_real(1));
    }
    json_t *message = json_pack("{so ss so s[[{ss} o]]}", "name", json_sprintf("m%d", name), "kind",
                                "histogram", "bounds", bounds, "series", "l", label, values);
    user_metrics_on_message(metrics, message, 1, "app", "app/Model");
    json_decref(message);
}

static void metrics_beyond_their_count_are_dropped(void **state)
{
    struct user_metrics metrics = {0};

    (void)state;
    for (int i = 0; i <= USER_METRICS_MAX; i++)
        record(&metrics, i, "a", 1);
    assert_int_equal(json_object_size(metrics.by_name), 1000);
    assert_int_equal(metrics.dropped, 1);
    user_metrics_fini(&metrics);
}

static void samples_buckets_and_labels_beyond_their_limits_are_dropped(void **state)
{
    struct user_metrics metrics = {0};
    char *label = alloc_format("%0*d", USER_METRICS_LABEL_BYTES_MAX, 0);

    (void)state;
    record(&metrics, 0, "a", 129);
    record(&metrics, 0, label, 128);
    assert_int_equal(metrics.dropped, 2);
    for (int i = 0; i <= USER_METRICS_VALUES_MAX / 130; i++)
        record(&metrics, i, "a", 128);
    assert_int_equal(metrics.value_count, 100000 / 130 * 130);
    assert_int_equal(metrics.dropped, 3);
    user_metrics_fini(&metrics);
    free(label);
}

static void a_metric_that_is_refused_again_and_again_is_warned_of_once(void **state)
{
    struct user_metrics metrics = {0};

    (void)state;
    for (int i = 0; i < 12; i++)
        record(&metrics, 0, "a", 129);
    record(&metrics, 1, "a", 129);
    assert_int_equal(json_object_size(metrics.warned), 2);
    user_metrics_fini(&metrics);
}

static void an_app_is_shown_only_its_own_series(void **state)
{
    struct user_metrics metrics = {0};
    struct buffer page = {0};
    json_t *message = json_pack("{ss ss s[[{ss} [i]]]}", "name", "m0", "kind", "counter", "series",
                                "l", "ours", 1);

    (void)state;
    user_metrics_on_message(&metrics, message, 1, "a", "a/Model");
    json_t *row = json_array_get(json_object_get(message, "series"), 0);
    json_object_set_new(json_array_get(row, 0), "l", json_string("theirs"));
    user_metrics_on_message(&metrics, message, 2, "b", "b/Model");
    user_metrics_write(&metrics, BYTES("a"), &page);
    ASSERT_BYTES(buffer_bytes(&page), BYTES("# HELP m0 m0\n# TYPE m0 counter\nm0{l=\"ours\"} 1\n"));
    json_decref(message);
    buffer_fini(&page);
    user_metrics_fini(&metrics);
}

static void only_the_first_batched_functions_are_shown(void **state)
{
    struct batches batches = {0};

    (void)state;
    for (int i = 0; i <= BATCHES_NAMES_MAX; i++) {
        json_t *message = json_pack("{so}", "name", json_sprintf("f%d", i));
        batches_on_message(&batches, message);
        json_decref(message);
    }
    assert_int_equal(batches.count, 64);
    assert_string_equal(batches.stats[63].name, "f63");
    batches_fini(&batches);
}

static void the_oldest_event_goes(void **state)
{
    struct events events = {0};

    (void)state;
    for (int i = 0; i <= EVENTS_MAX; i++)
        events_add(&events, alloc_format("event %d", i));
    json_t *all = events_describe(&events);
    char *first = json_dumps(json_array_get(all, 0), 0);
    assert_int_equal(json_array_size(all), 200);
    assert_non_null(strstr(first, "\"event 1\""));
    free(first);
    json_decref(all);
    events_fini(&events);
}

/* Adds a thousand different frames of this size, and returns how many are kept. */
static size_t count_frames_kept(int frame_bytes)
{
    uv_loop_t loop;
    struct deployments deployments = {.loop = &loop};
    struct history history;
    struct buffer out = {0};

    assert_int_equal(uv_loop_init(&loop), 0);
    history_init(&history, &deployments);
    for (int i = 1; i <= 1000; i++)
        history_add(&history, alloc_format("{\"n\":%*d}", frame_bytes - 6, i), i);
    history_write(&history, 0, &out);

    json_t *all = json_loadb(buffer_bytes(&out).data, buffer_size(&out), 0, NULL);
    json_t *frames = json_object_get(all, "frames");
    size_t count = json_array_size(frames);
    assert_int_equal(json_integer_value(json_object_get(json_array_get(frames, 0), "n")),
                     1001 - count);
    json_decref(all);
    buffer_fini(&out);
    history_fini(&history);
    uv_run(&loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&loop), 0);
    return count;
}

static void the_dashboards_oldest_frames_go(void **state)
{
    (void)state;
    assert_int_equal(count_frames_kept(100), 15 * 60 / 2);
    assert_int_equal(count_frames_kept(32 << 10), (8 << 20) / (32 << 10));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(metrics_beyond_their_count_are_dropped),
        cmocka_unit_test(samples_buckets_and_labels_beyond_their_limits_are_dropped),
        cmocka_unit_test(a_metric_that_is_refused_again_and_again_is_warned_of_once),
        cmocka_unit_test(an_app_is_shown_only_its_own_series),
        cmocka_unit_test(only_the_first_batched_functions_are_shown),
        cmocka_unit_test(the_oldest_event_goes),
        cmocka_unit_test(the_dashboards_oldest_frames_go),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
