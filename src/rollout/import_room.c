#include "rollout/import_room.h"

#include "base/alloc.h"
#include "spec/sources.h"

static bool is_in_the_way(const struct app *app, enum import_shortage shortage)
{
    json_t *import_bytes = json_object_get(app->spec.description, "import_bytes");

    /* Keep an app whose files are unchanged, even if memory is tight: it may need no restart. */
    if (shortage == IMPORT_LACKS_HOST)
        return sources_find_change(app->spec.sources) &&
               (uint64_t)json_integer_value(import_bytes) >
                   plan_free_host_bytes(&app->deployments->plan);
    for (size_t i = 0; i < app->spec.deployment_count; i++)
        if (app->spec.deployments[i].template.gpus != 0)
            return true;
    return false;
}

bool import_room_begin(struct deployments *deployments, const struct spec *wanted,
                       enum import_shortage shortage, double drain_timeout_s)
{
    bool has_any = false;

    for (size_t i = 0; i < wanted->app_count; i++) {
        struct app *app = apps_find(deployments, wanted->apps[i].name, APP_ACTIVE);
        if (!app || wanted->apps[i].description || !is_in_the_way(app, shortage))
            continue;
        has_any = true;
        app_on_rollout(app, ROLLOUT_UNLOAD);
        for (size_t j = 0; j < app->spec.deployment_count && drain_timeout_s >= 0; j++)
            deployment_limit_streams(app_deployment(app, j), units_ns(drain_timeout_s));
        events_add(&deployments->events,
                   alloc_format("%s stops, and its requests wait: there is too little %s memory to "
                                "import the new version beside it",
                                app->spec.name, shortage == IMPORT_LACKS_GPU ? "GPU" : "host"));
    }
    return has_any;
}

static bool keeps_template(const void *deployment)
{
    return !((const struct deployment *)deployment)->planned->is_unloading;
}

const struct deployment *import_room_find_streaming(const struct deployments *deployments)
{
    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        if (deployment->planned->is_unloading && deployment->planned->has_long_stream)
            return deployment;
    return NULL;
}

bool import_room_advance(struct deployments *deployments)
{
    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        if (deployment->planned->is_unloading &&
            !(deployment->planned->is_suspended && list_empty(&deployment->replicas)))
            return false;
    launcher_unload(&deployments->launcher, keeps_template);
    memory_scan_now(&deployments->scanner);
    return true;
}

void import_room_end(struct deployments *deployments)
{
    LIST_EACH (deployment, &deployments->all, struct deployment, link) {
        if (deployment->planned->is_unloading)
            deployment_limit_streams(deployment, deployment_stream_limit_of(deployment->spec));
        plan_on_rollout(deployment->planned, ROLLOUT_RESUME);
    }
    deployments_replan(deployments);
}
