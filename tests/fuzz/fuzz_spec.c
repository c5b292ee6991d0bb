/* A JSON array: flags, a manifest, and a description of each app. What is refused has a reason, and
 * what is accepted has all that the rest of the core takes for granted. */
#include "fuzz.h"
#include "spec/spec.h"

#include <stdlib.h>

bool fuzz_wants_json = true;

static void check_text(const char *text, size_t bytes_max)
{
    assert(*text && strlen(text) <= bytes_max && fuzz_is_one_line(bytes_from(text)));
}

static void check_counts(const struct spec_deployment *deployment)
{
    const struct scaling *replicas = &deployment->scaling,
                         *processes = &deployment->grouping.scaling;
    uint32_t most = grouping_count_replicas(&deployment->grouping, processes->max_replicas);

    assert(replicas->min_replicas <= replicas->max_replicas && replicas->target > 0);
    assert(processes->min_replicas <= processes->max_replicas);
    assert(deployment->grouping.size >= 1 && deployment->grouping.size <= GROUPING_SIZE_MAX);
    assert(most <= replicas->max_replicas && replicas->max_replicas <= SPEC_REPLICAS_MAX);
    assert(spec_first_replicas(deployment) >= replicas->min_replicas);
    assert(spec_first_replicas(deployment) <= most);
}

static void check_deployment(const struct spec_app *app, const struct spec_deployment *deployment)
{
    const struct spec_reply *replies[] = {&deployment->overload_reply, &deployment->timeout_reply};
    json_t *name;
    size_t index;

    check_text(deployment->name, SPEC_NAME_BYTES_MAX);
    check_counts(deployment);
    assert(deployment->lane_count >= 1 && deployment->lane_count <= QUEUE_LANES_MAX);
    for (unsigned lane = 0; lane < deployment->lane_count; lane++)
        assert(deployment->lanes[lane].slots && deployment->lanes[lane].slots <= SPEC_SLOTS_MAX);
    for (size_t i = 0; i < COUNT_OF(replies); i++)
        check_text(replies[i]->content_type, SPEC_NAME_BYTES_MAX); /* It becomes a header. */
    json_array_foreach (deployment->calls, index, name)
        assert(spec_find_callee(app, deployment, name) > deployment);
    /* Calls, updates and metrics tell an app's deployments apart by name. */
    for (const struct spec_deployment *other = app->deployments; other < deployment; other++)
        assert(strcmp(other->name, deployment->name) != 0);
}

static void check(const struct spec *spec)
{
    assert(spec->cores > 0 && spec->app_count <= SPEC_APPS_MAX);
    for (const struct spec_app *app = spec->apps; app < spec->apps + spec->app_count; app++) {
        const char *prefix = app->route_prefix;
        check_text(app->name, SPEC_NAME_BYTES_MAX);
        assert(!prefix || !*prefix || (*prefix == '/' && prefix[strlen(prefix) - 1] != '/'));
        assert(app->deployment_count);
        for (size_t i = 0; i < app->deployment_count; i++)
            check_deployment(app, &app->deployments[i]);
    }
}

static bool is_accepted(json_t *messages, const struct settings *settings)
{
    struct spec spec = {0};
    char *error = spec_read_manifest(&spec, json_array_get(messages, 1), settings);

    for (size_t i = 0; !error && i < spec.app_count; i++)
        error = spec_read_app(&spec.apps[i], json_array_get(messages, 2 + i), settings);
    if (!error)
        error = spec_finish(&spec);
    if (error)
        assert(*error && fuzz_is_one_line(bytes_from(error)));
    else
        check(&spec);

    bool has_any = !error && spec.app_count;
    free(error);
    spec_fini(&spec);
    return has_any;
}

bool fuzz_one(struct bytes input)
{
    json_t *messages = json_loadb(input.data, input.size, 0, NULL);
    json_t *server_flags = json_pack("{sf}", "cpus", 4.0);
    struct settings settings = {.target = "target", .flags = server_flags};
    bool result = !settings_override_flags(&settings, json_array_get(messages, 0)) &&
                  is_accepted(messages, &settings);

    json_decref(server_flags);
    json_decref(messages);
    return result;
}
