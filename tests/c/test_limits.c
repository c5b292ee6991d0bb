/* Those of docs/limits.md that a running server would take long to reach. */
#include "base/alloc.h"
#include "base/lines.h"
#include "check.h"
#include "server/reports/batches.h"
#include "server/reports/events.h"
#include "server/reports/user_metrics.h"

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
    user_metrics_hear(metrics, message, 1, "app", "app/Model");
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

static void only_the_first_batched_functions_are_shown(void **state)
{
    struct batches batches = {0};

    (void)state;
    for (int i = 0; i <= BATCHES_NAMES_MAX; i++) {
        json_t *message = json_pack("{so}", "name", json_sprintf("f%d", i));
        batches_hear(&batches, message);
        json_decref(message);
    }
    assert_int_equal(batches.count, 64);
    assert_string_equal(batches.tallies[63].name, "f63");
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

static void the_rest_of_a_long_line_is_passed_over(void **state)
{
    char *text = alloc_format("%0*d\nnext", LINES_BYTES_MAX + 1, 0);
    FILE *stream = fmemopen(text, strlen(text), "r");
    struct lines lines;

    (void)state;
    lines_init(&lines, stream);
    assert_int_equal(strlen(lines_next(&lines)), 64 << 10);
    assert_string_equal(lines_next(&lines), "next");
    assert_null(lines_next(&lines));
    lines_fini(&lines);
    fclose(stream);
    free(text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(metrics_beyond_their_count_are_dropped),
        cmocka_unit_test(samples_buckets_and_labels_beyond_their_limits_are_dropped),
        cmocka_unit_test(only_the_first_batched_functions_are_shown),
        cmocka_unit_test(the_oldest_event_goes),
        cmocka_unit_test(the_rest_of_a_long_line_is_passed_over),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
