#include "core/apps.h"

#include "base/alloc.h"
#include "core/replica.h"
#include "core/resources.h"

#include <stdlib.h>

/* ---- Finding ---- */

struct deployment *app_find_deployment(const struct app *app, const char *name)
{
    for (size_t i = 0; i < app->spec.deployment_count; i++)
        if (!strcmp(app->spec.deployments[i].name, name))
            return app_deployment(app, i);
    return NULL;
}

struct app *apps_find(const struct deployments *deployments, const char *name, enum app_state stage)
{
    APPS_EACH (app, deployments)
        if (app->state == stage && !strcmp(app->spec.name, name))
            return app;
    return NULL;
}

struct app *apps_find_primary(const struct deployments *deployments, const char *name)
{
    struct app *app = apps_find(deployments, name, APP_ACTIVE);

    app = app ? app : apps_find(deployments, name, APP_PENDING);
    return app ? app : apps_find(deployments, name, APP_DRAINING);
}

struct deployment *apps_find_callee(const struct deployments *deployments, struct bytes app_name,
                                    struct bytes name, const struct deployment *caller)
{
    const struct app *found = NULL;

    APPS_EACH (app, deployments)
        if (app->state != APP_DRAINING && (!found || app->state == APP_ACTIVE) &&
            bytes_equal(app_name, bytes_from(app->spec.name)))
            found = app;
    if (caller && bytes_equal(app_name, bytes_from(caller->app->name)))
        found = app_of(caller);
    for (size_t i = 0; found && i < found->spec.deployment_count; i++)
        if (!name.size || bytes_equal(name, bytes_from(found->spec.deployments[i].name)))
            return app_deployment(found, i);
    return NULL;
}

/* ---- Coming ---- */

struct app *app_new(struct deployments *deployments, struct spec_app *spec)
{
    struct loader *loader = deployments->loader;
    struct app *app = alloc_resize(NULL, sizeof *app);

    *app = (struct app){.deployments = deployments, .spec = *spec};
    *spec = (struct spec_app){0};
    list_append(&deployments->apps, &app->link);
    resources_add_to_plan(&loader->plan, &app->spec, &loader->gpus);
    for (size_t i = 0; i < app->spec.deployment_count; i++) {
        int error = deployment_start(deployments, &app->spec, &app->spec.deployments[i]);
        if (error) {
            app_free(app);
            errno = -error;
            return NULL;
        }
    }
    return app;
}

void app_activate(struct app *app)
{
    app->state = APP_ACTIVE;
    for (size_t i = 0; i < app->spec.deployment_count; i++) {
        struct deployment *deployment = app_deployment(app, i);
        deployment->has_started = true;
        deployment->planned->is_canary = false;
    }
}

/* ---- Changing in place ---- */

void app_reconfigure(struct app *app, struct spec_app *spec)
{
    struct spec_app before = app->spec;

    app->spec = *spec;
    app->spec.version = before.version;
    for (size_t i = 0; i < before.deployment_count; i++) {
        app->spec.deployments[i].planned = before.deployments[i].planned;
        deployment_reconfigure(app_deployment(app, i), &app->spec.deployments[i]);
    }
    *spec = before;
}

/* What costs least to lose: one that is parked or loading, and else the least busy. */
static struct replica *choose_surplus(const struct deployment *deployment)
{
    struct replica *chosen = NULL;

    LIST_EACH (replica, &deployment->replicas, struct replica, link) {
        if (!replica_is_awake(replica) && replica_plan_state(replica) != PLAN_STOPPING)
            return replica;
        if (replica_is_awake(replica) &&
            (!chosen || replica_running(replica) <= replica_running(chosen)))
            chosen = replica;
    }
    return chosen;
}

void app_trim(struct app *app)
{
    for (size_t i = 0; i < app->spec.deployment_count; i++) {
        struct deployment *deployment = app_deployment(app, i);
        const struct plan_deployment *planned = deployment->planned;

        while (plan_kept(planned) > planned->resources.scaling.max_replicas)
            replica_stop(choose_surplus(deployment), false);
        if (!planned->resources.scaling.max_replicas)
            deployment_refuse_as_unavailable(deployment);
    }
}

/* ---- Going ---- */

/* A route, a name or a lane that has changed would give the request another meaning. */
static bool takes_same_requests(const struct app *app, const struct app *other)
{
    const struct spec_deployment *ours = app->spec.deployments, *theirs = other->spec.deployments;
    bool is_same = spec_has_same_route(&app->spec, &other->spec) &&
                   !strcmp(ours->name, theirs->name) && ours->lane_count == theirs->lane_count;

    for (unsigned lane = 0; is_same && lane < ours->lane_count; lane++)
        is_same = json_equal(ours->lanes[lane].paths, theirs->lanes[lane].paths);
    return is_same && theirs->scaling.max_replicas;
}

/* Only the first deployment's requests are sure not to come from this version's own code. */
static void hand_over(struct app *app)
{
    struct deployment *first = app_deployment(app, 0);
    if (!first->dispatch.queue.waiting)
        return;

    const struct app *successor = apps_find(app->deployments, app->spec.name, APP_ACTIVE);
    if (successor && takes_same_requests(app, successor))
        dispatch_hand_over(first, app_deployment(successor, 0));
}

void app_retire(struct app *app, bool has_deadline)
{
    app->state = APP_DRAINING;
    app->has_deadline = has_deadline;
    app->deployments->going_count++;
    for (size_t i = 0; i < app->spec.deployment_count; i++) {
        struct plan_deployment *planned = app_deployment(app, i)->planned;
        planned->is_canary = planned->is_outgoing = false;
        planned->resources.scaling.min_replicas = planned->resources.scaling.initial_replicas = 0;
    }
    hand_over(app);
}

void app_remove(struct app *app)
{
    app_retire(app, true);
    APPS_EACH (other, app->deployments)
        other->has_deadline |=
            other->state == APP_DRAINING && !strcmp(other->spec.name, app->spec.name);
}

static bool has_ended(const struct deployment *deployment)
{
    return deployment->planned->is_closed && list_empty(&deployment->replicas) &&
           !queue_oldest(&deployment->dispatch.queue);
}

static bool calls_on(struct plan_deployment *from, const struct plan_deployment *to, uint64_t visit)
{
    from->mark = visit;
    LIST_EACH (call, &from->callees, struct plan_call, of_caller)
        if (call->callee == to ||
            (call->callee->mark != visit && calls_on(call->callee, to, visit)))
            return true;
    return false;
}

/* A destructor may make calls too, so a caller counts for as long as it has a replica. Another
 * app's counts only when all are stopping, and not in a circle, where someone must go first. */
static bool has_caller(const struct deployment *deployment, bool is_stopping)
{
    struct plan_deployment *planned = deployment->planned;

    LIST_EACH (call, &planned->callers, struct plan_call, of_callee) {
        const struct deployment *caller = call->caller->owner;
        if (has_ended(caller) || !(is_stopping || caller->app == deployment->app))
            continue;
        if (call->is_declared || !calls_on(planned, call->caller, ++planned->plan->marks))
            return true;
    }
    return false;
}

/* Of deployments that have been wound down together. */
struct remainder {
    bool has_requests, has_time;
};

static void wind_down(struct app *app, struct remainder *remainder)
{
    for (size_t i = 0; i < app->spec.deployment_count; i++) {
        struct deployment *deployment = app_deployment(app, i);
        deployment_begin_drain(deployment);
        remainder->has_requests |= queue_oldest(&deployment->dispatch.queue) != NULL;
        remainder->has_time |= !deployment->is_overdue;
    }
}

/* While any of them has a request, that may yet call any other. Returns whether all have ended. */
static bool close_in_order(struct app *app, struct remainder remainder, bool is_stopping)
{
    bool is_over = true;

    for (size_t i = 0; i < app->spec.deployment_count; i++) {
        struct deployment *deployment = app_deployment(app, i);
        if (deployment->planned->is_closed) {
            if (!remainder.has_time && queue_oldest(&deployment->dispatch.queue) &&
                !has_caller(deployment, is_stopping))
                deployment_close(deployment);
            deployment_close_if_idle(deployment);
        } else if (!has_caller(deployment, is_stopping)) {
            if (!remainder.has_time)
                deployment_close(deployment);
            else if (!remainder.has_requests)
                deployment_close_if_idle(deployment);
        }
        is_over &= has_ended(deployment);
    }
    return is_over;
}

/* An update lifts the pins of versions that have no room side by side. */
static void restore_pins(struct app *app)
{
    for (size_t i = 0; i < app->spec.deployment_count; i++)
        app->spec.deployments[i].planned->resources.is_pinned = app->spec.deployments[i].is_pinned;
}

void apps_advance(struct deployments *deployments)
{
    if (!deployments->going_count)
        return;
    APPS_EACH (app, deployments) {
        if (app->state != APP_DRAINING)
            continue;
        hand_over(app); /* A request whose replica has died may be waiting again. */
        struct remainder remainder = {.has_time = !app->has_deadline};
        if (app->has_deadline)
            wind_down(app, &remainder);
        app->is_over = close_in_order(app, remainder, false);
        struct app *current =
            app->is_over ? apps_find(deployments, app->spec.name, APP_ACTIVE) : NULL;
        if (current && !current->is_updating)
            restore_pins(current);
    }
    APPS_EACH (app, deployments)
        if (app->is_over)
            app_free(app);
}

bool apps_wind_down(struct deployments *deployments, bool may_close)
{
    struct remainder remainder = {.has_requests = !may_close};
    bool is_over = true;

    APPS_EACH (app, deployments)
        wind_down(app, &remainder);
    APPS_EACH (app, deployments)
        is_over &= close_in_order(app, remainder, true);
    return is_over;
}

void app_free(struct app *app)
{
    struct deployments *deployments = app->deployments;

    for (size_t i = 0; i < app->spec.deployment_count; i++) {
        if (app_deployment(app, i))
            deployment_free(app_deployment(app, i));
        plan_remove_deployment(app->spec.deployments[i].planned);
    }
    deployments->going_count -= app->state == APP_DRAINING;
    deployments_replan(deployments);
    memory_scan_soon(&deployments->scanner);
    list_remove(&app->link);
    spec_app_fini(&app->spec);
    free(app->update_error);
    free(app);
}
