#include "rollout/change.h"

#include "base/alloc.h"
#include "core/runtime_config.h"
#include "policy/memory/pressure.h"
#include "policy/planner/reason.h"
#include "spec/difference.h"

#include <assert.h>
#include <stdlib.h>

const char *change_name(enum change_kind kind)
{
    static const char *const names[] = {[CHANGE_NONE] = "unchanged",
                                        [CHANGE_ADD] = "added",
                                        [CHANGE_REPLACE] = "replaced",
                                        [CHANGE_RECONFIGURE] = "reconfigured",
                                        [CHANGE_REMOVE] = "removed"};
    return names[kind];
}

/* It has given up its replicas and templates for the import, so there is nothing left to keep. */
static bool has_vacated(const struct app *app)
{
    return app_deployment(app, 0)->planned->is_unloading;
}

struct change change_to(struct deployments *deployments, struct spec_app *spec, bool restarts)
{
    struct change change = {.kind = CHANGE_ADD,
                            .name = alloc_string(spec->name),
                            .old = apps_find(deployments, spec->name, APP_ACTIVE),
                            .spec = *spec};

    *spec = (struct spec_app){0};
    if (change.old && (restarts || has_vacated(change.old) ||
                       difference_needs_restart(&change.old->spec, &change.spec))) {
        change.kind = CHANGE_REPLACE;
    } else if (change.old) {
        change.kind =
            difference_in_tuning(&change.old->spec, &change.spec) ? CHANGE_RECONFIGURE : CHANGE_NONE;
        change.new = change.old;
    }
    return change;
}

struct change change_remove(struct app *app)
{
    return (struct change){CHANGE_REMOVE, alloc_string(app->spec.name), app};
}

void change_fini(struct change *change)
{
    spec_app_fini(&change->spec);
    free(change->name);
}

static void mark_outgoing(struct app *app, bool is_outgoing)
{
    for (size_t i = 0; i < app->spec.deployment_count; i++)
        app_deployment(app, i)->planned->is_outgoing = is_outgoing;
}

/* New live settings that no replica is there to refuse would fail the next request instead. */
static void try_unheard_settings(struct app *app, const struct spec_app *before)
{
    for (size_t i = 0; i < app->spec.deployment_count; i++) {
        const struct deployment *deployment = app_deployment(app, i);
        struct plan_deployment *planned = deployment->planned;
        if (runtime_config_differs(deployment->spec, &before->deployments[i]) && !plan_kept(planned))
            planned->is_canary = planned->resources.scaling.max_replicas > 0;
    }
}

char *change_begin(struct change *change, struct deployments *deployments)
{
    if (change->kind == CHANGE_RECONFIGURE) {
        app_reconfigure(change->old, &change->spec);
        try_unheard_settings(change->old, &change->spec);
    } else if (change->kind == CHANGE_ADD || change->kind == CHANGE_REPLACE) {
        change->new = app_new(deployments, &change->spec);
        if (!change->new)
            return alloc_format("cannot make the queues of %s: %s", change->name, strerror(errno));
    }
    if (change->kind == CHANGE_REPLACE) {
        for (size_t i = 0; i < change->new->spec.deployment_count; i++) {
            struct deployment *deployment = app_deployment(change->new, i);
            struct deployment *before = app_find_deployment(change->old, deployment->spec->name);
            plan_begin_canary(deployment->planned, before ? before->planned : NULL);
            if (before && deployment->spec->cuts_streams)
                deployment_limit_streams(before, deployment->stream_limit_ns);
        }
    }
    if (change->old) {
        change->old->is_updating = change->kind != CHANGE_NONE;
        change->old->is_reconfiguring = change->kind == CHANGE_RECONFIGURE;
        mark_outgoing(change->old, change->old != change->new);
    }
    change->has_begun = true;
    return NULL;
}

/* ---- Waiting ---- */

/* Returns whether it had any. */
static bool lift_pins(struct app *app)
{
    bool had_any = false;

    for (size_t i = 0; i < app->spec.deployment_count; i++) {
        struct plan_resources *resources = &app_deployment(app, i)->planned->resources;
        had_any |= resources->is_pinned;
        resources->is_pinned = false;
    }
    return had_any;
}

static char *judge_trial(struct change *change, struct plan_deployment *planned)
{
    if (!planned->is_canary || !plan_lacks_room(planned))
        return NULL;
    if (change->kind == CHANGE_RECONFIGURE) { /* There is no other version to take the room from. */
        planned->is_canary = false;
        return NULL;
    }
    bool old_was_pinned = lift_pins(change->old);
    if (lift_pins(change->new) || old_was_pinned)
        deployments_replan(change->old->deployments);
    else if (planned->wait.why == WHY_NEVER_FITS)
        return reason_for_wait(planned, planned->wait);
    return NULL;
}

static void stop_holding(struct app *old)
{
    for (size_t i = 0; i < old->spec.deployment_count; i++) {
        struct plan_deployment *planned = app_deployment(old, i)->planned;
        if (planned->is_suspended)
            deployments_replan(old->deployments);
        planned->is_suspended = planned->is_unloading = false;
    }
    dispatch_pause(app_deployment(old, 0), false);
}

/* Whether the new version needs room that a stream of the old one keeps, perhaps for ever. */
static bool awaits_stream(const struct change *change)
{
    for (size_t i = 0; i < change->new->spec.deployment_count; i++) {
        const struct plan_deployment *planned = app_deployment(change->new, i)->planned;
        if (planned->is_canary && plan_lacks_room(planned) &&
            planned->obstacle.hold == PROTECTED_STREAM &&
            app_of(planned->obstacle.holder->owner) == change->old)
            return true;
    }
    return false;
}

/* A request that the old version began now would find a callee gone, and have to bring it back. */
static void hold_at_the_door(const struct change *change)
{
    struct deployment *first = app_deployment(change->old, 0);
    bool must_wait = false;

    for (size_t i = 1; i < change->old->spec.deployment_count; i++)
        must_wait |= app_deployment(change->old, i)->planned->is_suspended;
    for (size_t i = 0; i < change->new->spec.deployment_count; i++) {
        const struct plan_deployment *planned = app_deployment(change->new, i)->planned;
        must_wait |= planned->is_canary && planned->wait.why == WHY_AWAITING_TURN &&
                     planned->wait.other && app_of(planned->wait.other->owner) == change->old;
    }
    if (must_wait) {
        first->planned->is_suspended = true;
        dispatch_pause(first, true);
    }
}

/* Whether requests are waiting for room that the new version has taken. */
static bool is_starved(const struct app *old)
{
    for (size_t i = 0; i < old->spec.deployment_count; i++)
        if (app_deployment(old, i)->planned->starved_since_ns != NEVER)
            return true;
    return false;
}

static bool has_come(const struct deployment *deployment, bool is_urgent)
{
    const struct plan_deployment *planned = deployment->planned;

    return !planned->is_canary && (is_urgent || plan_is_stable(planned)) &&
           (planned->is_measured || !deployment_awake_processes(deployment));
}

static bool fails_to_start(const struct change *change, const struct deployment *deployment)
{
    if (change->kind != CHANGE_RECONFIGURE)
        return deployment->has_given_up;
    if (deployment->planned->is_canary)
        return deployment->failed_starts;
    return deployment_has_failed(deployment) && !plan_is_stable(deployment->planned);
}

char *change_advance(struct change *change, bool *is_logged)
{
    bool is_urgent = change->kind == CHANGE_REPLACE && is_starved(change->old);

    change->is_ready = true;
    if (change->kind == CHANGE_NONE || change->kind == CHANGE_REMOVE)
        return NULL;
    if (change->kind == CHANGE_REPLACE && awaits_stream(change))
        stop_holding(change->old);
    else if (change->kind == CHANGE_REPLACE)
        hold_at_the_door(change);
    for (size_t i = 0; i < change->new->spec.deployment_count; i++) {
        struct deployment *deployment = app_deployment(change->new, i);
        if (fails_to_start(change, deployment)) {
            *is_logged = true;
            return alloc_format("%s failed to start: %s", deployment->label,
                                deployment->start_error);
        }
        if (deployment->config_error)
            return alloc_format("%s refused its new settings: %s", deployment->label,
                                deployment->config_error);
        char *error = judge_trial(change, deployment->planned);
        if (error)
            return error;
        change->is_ready &= has_come(deployment, is_urgent) && runtime_config_is_applied(deployment);
    }
    for (size_t i = 0; change->is_ready && i < change->new->spec.deployment_count; i++) {
        /* Beside an old version, what the other processes take is more than it will be. */
        uint64_t others_bytes = change->old ? 0 : change->new->deployments->scanner.others_bytes;
        char *error =
            pressure_check_one_fits(change->new->spec.deployments[i].planned, others_bytes);
        if (error)
            return error;
    }
    return NULL;
}

void change_stand_by(struct change *change)
{
    if (change->kind == CHANGE_REPLACE && change->is_ready)
        stop_holding(change->old);
}

/* ---- Ending ---- */

void change_commit(struct change *change)
{
    if (change->old) {
        change->old->is_updating = change->old->is_reconfiguring = false;
        stop_holding(change->old);
        alloc_replace(&change->old->update_error, NULL);
    }
    switch (change->kind) {
    case CHANGE_NONE:
        app_reconfigure(change->old, &change->spec); /* For its files' new stamps. */
        break;
    case CHANGE_ADD:
        app_activate(change->new);
        break;
    case CHANGE_REPLACE:
        app_activate(change->new);
        app_retire(change->old, false);
        break;
    case CHANGE_RECONFIGURE:
        app_trim(change->new);
        break;
    case CHANGE_REMOVE:
        app_remove(change->old);
        break;
    }
    change->old = change->new = NULL;
}

/* A replica that is loading with the settings that are being taken back might never finish. */
static void stop_misled(struct app *app, const struct spec_app *before)
{
    for (size_t i = 0; i < app->spec.deployment_count; i++) {
        struct deployment *deployment = app_deployment(app, i);
        LIST_EACH (replica, &deployment->replicas, struct replica, link)
            if (replica_plan_state(replica) == PLAN_STARTING && replica->process &&
                replica->config_version == deployment->config_version &&
                runtime_config_differs(deployment->spec, &before->deployments[i]))
                replica_stop(replica, true);
    }
}

void change_undo(struct change *change, const char *error)
{
    if (change->old && change->kind != CHANGE_NONE) {
        change->old->is_updating = change->old->is_reconfiguring = false;
        stop_holding(change->old);
        mark_outgoing(change->old, false);
        for (size_t i = 0; i < change->old->spec.deployment_count; i++)
            deployment_limit_streams(app_deployment(change->old, i),
                                     deployment_stream_limit_of(&change->old->spec.deployments[i]));
        alloc_replace(&change->old->update_error, alloc_string(error));
    }
    if (change->has_begun && change->kind == CHANGE_RECONFIGURE) {
        assert(change->old);
        stop_misled(change->old, &change->spec);
        app_reconfigure(change->old, &change->spec);
        app_activate(change->old); /* It ends any trial. */
        app_trim(change->old);
    } else if (change->has_begun && change->new != change->old && change->new) {
        for (size_t i = 0; i < change->new->spec.deployment_count; i++)
            deployment_close(app_deployment(change->new, i));
        app_retire(change->new, true);
    }
    change->old = change->new = NULL;
}
