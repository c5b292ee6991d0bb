/* How flags, hotdesk.yaml and an adapter's description combine, and which changes restart an app.
 */
#include "check.h"

#include "base/alloc.h"
#include "spec/difference.h"

#include <stdlib.h>

#define TEMPLATE "{'framework': 'f', 'module': 'm', 'code': {}, 'env': {'A': 'code', 'B': 'code'}}"

/* Parses JSON that is written with single quotes. Takes `text`. */
static json_t *parse(char *text)
{
    for (char *c = text; (c = strchr(c, '\''));)
        *c = '"';
    json_t *json = json_loads(text, 0, NULL);
    assert_non_null(json);
    free(text);
    return json;
}

/* Reads one app, whose manifest has its description. The three texts are members of an object. */
static struct spec read_spec(const char *top, const char *file, const char *flags)
{
    struct spec spec = {0};
    struct settings settings = {.target = "target", .flags = parse(alloc_format("{%s}", flags))};
    json_t *manifest = parse(alloc_format(
        "{'version': 1, 'http': {'port': 3000}, 'settings': {%s}, 'apps': [{'name': 'app', "
        "'template': " TEMPLATE ", 'env': {'B': 'file'}, "
        "'overrides': [{'deployment': null, 'place': 'f:1', 'settings': {%s}}], "
        "'description': {'fingerprint': 'x', 'deployments': [{'name': 'Model', "
        "'template': " TEMPLATE ", 'lanes': [{'slots': 5}], 'retries': 1, 'drain_timeout_s': 20, "
        "'timeout_excludes_calls': true, 'access_log': 'off', "
        "'scaling': {'min_replicas': 2, 'max_replicas': 4, 'aggregation': 'mean'}}]}}]}",
        top, file));

    assert_null(spec_read_manifest(&spec, manifest, &settings));
    json_decref(manifest);
    settings_fini(&settings);
    return spec;
}

static void a_flag_beats_the_file_which_beats_the_framework_and_the_default(void **state)
{
    static const struct {
        const char *file, *flags;
        uint64_t drain_s, hang_s;
    } cases[] = {
        {"", "", 20, 3600},
        {"'drain_timeout_s': 6, 'hang_timeout_s': 7", "", 6, 7},
        {"'drain_timeout_s': 6, 'hang_timeout_s': 7", "'drain_timeout_s': 1", 1, 7},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct spec spec = read_spec("", cases[i].file, cases[i].flags);
        const struct spec_deployment *deployment = spec.apps->deployments;
        assert_int_equal(deployment->drain_timeout_ns, SECONDS(cases[i].drain_s));
        assert_int_equal(deployment->hang_timeout_ns, SECONDS(cases[i].hang_s));
        assert_true(deployment->scaling.target == 2);
        assert_int_equal(deployment->cuts_streams, i > 0);
        spec_fini(&spec);
    }
}

static void the_files_settings_reach_the_deployment(void **state)
{
    struct spec spec = read_spec(
        "",
        "'upscale_delay_s': 1, 'downscale_delay_s': 2, 'target_ongoing_requests': 4, "
        "'num_gpus': 0.25, 'num_cpus': 2, 'gpu_memory': 6000000000, 'pinned': true, "
        "'evictable': false, 'max_queued_requests': 0, 'request_timeout_s': 5, 'retries': 0, "
        "'access_log': 'json', 'share_weights': true",
        "");
    const struct spec_deployment *deployment = spec.apps->deployments;
    json_t *env = parse(alloc_string("{'A': 'code', 'B': 'file'}"));

    (void)state;
    assert_int_equal(deployment->scaling.up_delay_ns, SECONDS(1));
    assert_int_equal(deployment->scaling.down_delay_ns, SECONDS(2));
    assert_true(deployment->scaling.target == 4);
    assert_true(deployment->template.gpus == 0.25 && deployment->template.cpus == 2);
    assert_true(spec.apps->guess.gpus == 0.25 && spec.apps->guess.cpus == 2);
    assert_true(json_equal(deployment->template.env, env) && json_equal(spec.apps->guess.env, env));
    assert_true(deployment->gpu_bytes == 6000000000 && deployment->takes_any_gpu);
    assert_true(deployment->is_pinned && deployment->keeps_state && !deployment->repeatable);
    assert_true(deployment->shares_weights && spec.apps->may_share_weights);
    assert_int_equal(deployment->waiting_max, 0);
    assert_int_equal(deployment->timeout_ns, SECONDS(5));
    assert_false(deployment->timeout_excludes_calls);
    assert_int_equal(deployment->access_log, SPEC_LOG_JSON);
    json_decref(env);
    spec_fini(&spec);
}

/* Returns a flag whose value differs from what the app has without it. */
static char *make_flag(const struct setting *row)
{
    if (row->type == SETTING_BOOL)
        return alloc_format("'%s': true", row->key);
    if (row->type == SETTING_CHOICE)
        return alloc_format("'%s': 'json'", row->key);
    return alloc_format("'%s': %.0f", row->key, row->high < 1e7 ? row->high : 1e7);
}

static void each_row_changes_an_app_as_its_scope_says(void **state)
{
    struct spec running = read_spec("", "", "");

    (void)state;
    for (const struct setting *row = settings_table; row->key; row++) {
        if (row->scope == SETTING_OF_SERVER)
            continue;
        char *flag = make_flag(row);
        struct spec wanted = read_spec("", "", flag);
        bool restarts = difference_needs_restart(running.apps, wanted.apps);
        assert_int_equal(restarts, row->scope == SETTING_OF_REPLICAS);
        assert_true(restarts || difference_in_tuning(running.apps, wanted.apps));
        assert_false(difference_needs_restart(wanted.apps, wanted.apps));
        assert_false(difference_in_tuning(wanted.apps, wanted.apps));
        spec_fini(&wanted);
        free(flag);
    }
    spec_fini(&running);
}

static void a_flag_that_changes_nothing_restarts_nothing(void **state)
{
    struct spec running = read_spec("", "'num_gpus': 0", "'replicas': 1");
    struct spec wanted = read_spec("", "'num_gpus': 0",
                                   "'replicas': 1, 'max_ongoing_requests': 5, 'num_gpus': 1, "
                                   "'replicas_per_process': 4");

    (void)state;
    assert_false(difference_needs_restart(running.apps, wanted.apps));
    spec_fini(&running);
    spec_fini(&wanted);
}

static void only_a_server_setting_that_a_file_would_change_gets_a_warning(void **state)
{
    struct spec running = read_spec("'max_wait': 3", "", "'cpus': 2");
    struct spec wanted =
        read_spec("'memory': 2e6, 'cpus': 1, 'log_format': 'text'", "", "'cpus': 2");
    json_t *warnings = json_array();

    (void)state;
    difference_list_fixed(&running, &wanted, warnings);
    assert_int_equal(json_array_size(warnings), 1);
    assert_non_null(strstr(json_string_value(json_array_get(warnings, 0)), "server's memory"));
    json_decref(warnings);
    spec_fini(&running);
    spec_fini(&wanted);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_flag_beats_the_file_which_beats_the_framework_and_the_default),
        cmocka_unit_test(the_files_settings_reach_the_deployment),
        cmocka_unit_test(each_row_changes_an_app_as_its_scope_says),
        cmocka_unit_test(a_flag_that_changes_nothing_restarts_nothing),
        cmocka_unit_test(only_a_server_setting_that_a_file_would_change_gets_a_warning),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
