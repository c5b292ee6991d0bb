#include "rollout/import_room.h"

#include "base/alloc.h"
#include "core/replica.h"
#include "policy/memory/pressure.h"
#include "policy/planner/protection.h"
#include "spec/sources.h"

/* What the running version's import took, without its constructors. */
static uint64_t measure_import(const struct app *app)
{
    return (uint64_t)json_integer_value(json_object_get(app->spec.description, "import_bytes"));
}

static bool is_in_the_way(const struct app *app, enum import_shortage want)
{
    /* With the same files, the update may well need no restart, which is worth a tight moment. */
    if (want == IMPORT_LACKS_HOST)
        return sources_find_change(app->spec.sources) &&
               measure_import(app) > plan_free_host_bytes(&app->deployments->loader->plan);
    for (size_t i = 0; i < app->spec.deployment_count; i++)
        if (app->spec.deployments[i].template.gpus != 0)
            return true;
    return false;
}

bool import_room_begin(struct deployments *deployments, const struct spec *wanted, enum import_shortage want,
                  double drain_timeout_s)
{
    bool has_any = false;

    for (size_t i = 0; i < wanted->app_count; i++) {
        struct app *app = apps_find(deployments, wanted->apps[i].name, APP_ACTIVE);
        if (!app || wanted->apps[i].description || !is_in_the_way(app, want))
            continue;
        has_any = true;
        for (size_t j = 0; j < app->spec.deployment_count; j++) {
            app->spec.deployments[j].planned->is_unloading = true;
            if (drain_timeout_s >= 0)
                deployment_limit_streams(app_deployment(app, j), units_ns(drain_timeout_s));
        }
        events_add(&deployments->events,
                   alloc_format("%s stops, and its requests wait: there is too little %s memory to "
                                "import the new version beside it",
                                app->spec.name, want == IMPORT_LACKS_GPU ? "GPU" : "host"));
    }
    return has_any;
}

static bool has_caller_left(const struct plan_deployment *callee)
{
    LIST_EACH (call, &callee->callers, struct plan_call, of_callee)
        if (call->is_declared && (!call->caller->is_suspended || !list_empty(&call->caller->replicas)))
            return true;
    return false;
}

/* It did the import for the templates that are its copies. `stem` may be NULL. */
static void unload_stem(const struct deployments *deployments, struct template *stem)
{
    if (!stem || stem->state != TEMPLATE_FORKING)
        return;
    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        if (deployment->template->stem == stem && !deployment->planned->is_unloading)
            return;
    template_unload(stem);
}

const struct deployment *import_room_find_streaming(const struct deployments *deployments)
{
    uint64_t now_ns = uv_hrtime();

    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        LIST_EACH (replica, &deployment->planned->replicas, struct plan_replica, link)
            if (deployment->planned->is_unloading && replica->state == PLAN_AWAKE &&
                protection_has_long_stream(replica, now_ns))
                return deployment;
    return NULL;
}

static void serve_on(struct deployments *deployments)
{
    LIST_EACH (deployment, &deployments->all, struct deployment, link) {
        if (deployment->planned->is_suspended)
            deployments_replan(deployments);
        deployment->planned->is_suspended = false;
    }
}

bool import_room_advance(struct deployments *deployments)
{
    bool have_gone = true;

    if (import_room_find_streaming(deployments)) {
        serve_on(deployments);
        return false;
    }
    LIST_EACH (deployment, &deployments->all, struct deployment, link) {
        struct plan_deployment *planned = deployment->planned;
        /* Once held, it gets a replica only for a call that was not declared, and only so long. */
        if (planned->is_unloading &&
            !(planned->is_suspended ? plan_holds_up_caller(planned) : has_caller_left(planned))) {
            planned->is_suspended = true;
            LIST_EACH (replica, &deployment->replicas, struct replica, link)
                if (replica->planned->state != PLAN_STOPPING)
                    replica_stop_for_update(replica);
        }
        have_gone &=
            !planned->is_unloading || (planned->is_suspended && list_empty(&deployment->replicas));
    }
    LIST_EACH (deployment, &deployments->all, struct deployment, link) {
        if (!have_gone || !deployment->planned->is_unloading)
            continue;
        branch_unload(&deployment->branch);
        if (deployment->template->state == TEMPLATE_FORKING)
            template_unload(deployment->template);
        unload_stem(deployments, deployment->template->stem);
        memory_scan_now(&deployments->scanner);
    }
    return have_gone;
}

void import_room_end(struct deployments *deployments)
{
    LIST_EACH (deployment, &deployments->all, struct deployment, link) {
        if (deployment->planned->is_unloading)
            deployment_limit_streams(deployment, deployment_stream_limit_of(deployment->spec));
        deployment->planned->is_unloading = deployment->planned->is_suspended = false;
    }
    deployments_replan(deployments);
}
