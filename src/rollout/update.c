#include "rollout/update.h"

#include "base/alloc.h"
#include "base/log.h"
#include "core/resources.h"
#include "core/runtime_config.h"
#include "policy/planner/reason.h"
#include "rollout/import_room.h"
#include "server/ports.h"
#include "spec/difference.h"
#include "spec/sources.h"

#include <stdlib.h>

enum { PROGRESS_MS = 5000, PROGRESS_MS_MAX = 60000 };

/* NOLINTBEGIN(bugprone-macro-parentheses): a name cannot be parenthesised. */
#define CHANGES_EACH(item, update)                                                                 \
    for (struct change *item = (update)->changes,                                                  \
                       *end_ = item ? item + (update)->change_count : NULL;                        \
         item != end_; item++)
/* NOLINTEND(bugprone-macro-parentheses) */

static struct deployments *deployments_of(const struct update *update)
{
    return &update->server->deployments;
}

static void add_change(struct update *update, struct change change)
{
    update->changes = alloc_resize(update->changes, ++update->change_count * sizeof change);
    update->changes[update->change_count - 1] = change;
}

static struct change *find_change(const struct update *update, const char *name)
{
    CHANGES_EACH (change, update)
        if (!strcmp(change->name, name))
            return change;
    return NULL;
}

/* The process that sent the message has logged them itself. */
static void pass_on_warnings(struct update *update, json_t *message)
{
    json_t *warning;
    size_t index;

    json_array_foreach (json_object_get(message, "warnings"), index, warning)
        if (json_is_string(warning))
            json_array_append(update->warnings, warning);
}

/* ---- Ending ---- */

/* Takes `result`. */
static void end(struct update *update, json_t *result)
{
    struct updates *updates = &update->server->updates;

    if (update->step != UPDATE_QUEUED) {
        log_tap(NULL, NULL);
        uv_timer_stop(&updates->timer);
    }
    if (!update->is_abandoned)
        update->client.on_end(update->client.context, update, result);
    json_decref(result);

    if (update->has_vacated)
        import_room_end(deployments_of(update));
    CHANGES_EACH (change, update)
        change_fini(change);
    if (update->load.loader)
        load_fini(&update->load);
    list_remove(&update->link);
    updates->count--;
    json_decref(update->order.holder);
    json_decref(update->warnings);
    free(update->changes);
    free(update);
}

/* Takes `error`. */
static void fail(struct update *update, char *error)
{
    const struct spec *spec = &update->load.spec;

    if (!update->is_logged)
        log_error("%s", error);
    CHANGES_EACH (change, update)
        change_undo(change, error);
    for (size_t i = 0; update->step == UPDATE_LOADING && i < spec->app_count; i++) {
        const char *name = spec->apps[i].name;
        struct app *app = name ? apps_find(deployments_of(update), name, APP_ACTIVE) : NULL;
        if (app)
            alloc_replace(&app->update_error, alloc_string(error));
    }
    ingress_route(&update->server->ingress);

    json_t *text = json_string(error);
    end(update, json_pack("{so sO}", "error", text ? text : json_string("see the server's log"),
                          "warnings", update->warnings));
    free(error);
}

static json_t *describe_result(const struct update *update)
{
    json_t *apps = json_array();

    CHANGES_EACH (change, update) {
        const struct app *app = apps_find(deployments_of(update), change->name, APP_ACTIVE);
        json_array_append_new(apps, json_pack("{ss ss ss?}", "name", change->name, "change",
                                              change_name(change->kind), "route_prefix",
                                              app ? spec_route(&app->spec) : NULL));
    }
    return json_pack("{ss? so sO}", "url", update->server->url, "apps", apps, "warnings",
                     update->warnings);
}

/* ---- Starting ---- */

static void welcome(struct server *server, const struct app *app)
{
    for (size_t i = 0; i < app->spec.deployment_count; i++) {
        const struct deployment *deployment = app_deployment(app, i);
        if (deployment->template->obstacle && deployment->spec->scaling.max_replicas > 1)
            log_info("%s runs in fresh processes, which share less memory, because %s",
                     deployment->label, deployment->template->obstacle);
        /* Not sooner: what an import holds before it has a seat would read as someone else's. */
        if (deployment->planned->resources.gpus)
            gpus_monitor(&server->loader.gpus);
    }
    if (app->spec.route_prefix && *app->spec.route_prefix)
        log_info("%s is at %s%s", app->spec.name, server->url, app->spec.route_prefix);
}

static void commit(struct update *update)
{
    struct server *server = update->server;

    log_tap(NULL, NULL); /* The result says the rest. */
    CHANGES_EACH (change, update) {
        if (change->new)
            change->new->is_from_file = update->load.spec.is_file;
        if (change->new && change->new != change->old)
            welcome(server, change->new);
        change_commit(change);
        if (server->state == SERVER_SERVING && change->kind != CHANGE_NONE)
            events_add(&server->deployments.events,
                       alloc_format("%s is %s", change->name, change_name(change->kind)));
    }
    ingress_route(&server->ingress);
    templates_drop_spares(&server->loader.templates, false);
}

static void advance_starting(struct update *update)
{
    bool is_ready = true;

    CHANGES_EACH (change, update) {
        char *error = change_advance(change, &update->is_logged);
        if (error) {
            fail(update, error);
            return;
        }
        is_ready &= change->is_ready;
    }
    if (!is_ready) {
        CHANGES_EACH (change, update)
            change_stand_by(change);
        return;
    }
    if (!ports_open_public(update->server)) {
        update->is_logged = true;
        fail(update, alloc_string("the port cannot be opened"));
        return;
    }
    commit(update);
    end(update, describe_result(update));
}

/* Judges the apps that there would be afterwards. */
static char *check_outcome(const struct update *update)
{
    struct deployments *deployments = deployments_of(update);
    size_t count = 0, capacity = update->change_count;
    char *error = NULL;

    APPS_EACH (app, deployments)
        capacity++;
    const struct spec_app **apps = (const struct spec_app **)alloc_zeroed(capacity, sizeof(void *));
    APPS_EACH (app, deployments) {
        if (app->state == APP_ACTIVE && !find_change(update, app->spec.name))
            apps[count++] = &app->spec;
    }
    size_t staying = count;
    CHANGES_EACH (change, update) {
        for (size_t i = 0; change->spec.name && i < staying && !error; i++)
            error = spec_check_conflict(apps[i], &change->spec);
        if (change->spec.name)
            apps[count++] = &change->spec;
    }
    if (!error && count > SPEC_APPS_MAX)
        error = alloc_format("a server holds at most %d apps. Remove some", SPEC_APPS_MAX);
    error = error ? error : resources_check(apps, count, &deployments->loader->gpus);
    free((void *)apps);
    return error;
}

static char *begin_changes(struct update *update)
{
    struct server *server = update->server;
    struct spec *spec = &update->load.spec;

    for (size_t i = 0; i < spec->app_count; i++) {
        pass_on_warnings(update, spec->apps[i].description);
        add_change(update, change_to(&server->deployments, &spec->apps[i], update->order.restarts));
    }
    APPS_EACH (app, &server->deployments)
        if (spec->is_file && app->is_from_file && app->state == APP_ACTIVE &&
            !find_change(update, app->spec.name))
            add_change(update, change_remove(app));

    char *error = check_outcome(update);
    CHANGES_EACH (change, update)
        error = error ? error : change_begin(change, &server->deployments);
    if (error)
        return error;
    templates_drop_unused(&server->loader.templates);
    ingress_route(&server->ingress);
    memory_scan_now(&server->deployments.scanner);
    update->step = UPDATE_STARTING;
    if (server->state != SERVER_LOADING)
        return NULL;
    server->state = SERVER_STARTING;
    update->is_logged = spec->opens_early && !ports_open_public(server);
    return update->is_logged ? alloc_string("the port cannot be opened") : NULL;
}

/* ---- Loading ---- */

/* Spares an app its import if it was asked for in the same words, and no file of it has changed. */
static char *reuse_descriptions(struct update *update)
{
    struct spec *spec = &update->load.spec;
    char *error = NULL;

    for (size_t i = 0; i < spec->app_count && !error && !update->order.restarts; i++) {
        struct spec_app *wanted = &spec->apps[i];
        const struct app *app = apps_find(deployments_of(update), wanted->name, APP_ACTIVE);
        if (app && json_equal(app->spec.request, wanted->request) &&
            !sources_find_change(app->spec.sources))
            error = spec_read_app(wanted, app->spec.description, &update->order.settings);
    }
    return error;
}

static bool has_imports(const struct spec *spec)
{
    for (size_t i = 0; i < spec->app_count; i++)
        if (!spec->apps[i].description)
            return true;
    return false;
}

static bool vacates(struct update *update, enum import_shortage want)
{
    if (update->has_vacated || !import_room_begin(deployments_of(update), &update->load.spec, want,
                                             update->order.settings.drain_timeout_s))
        return false;
    update->has_vacated = true;
    update->step = UPDATE_VACATING;
    return true;
}

static void begin_loading(struct update *update)
{
    if (update->load.loader)
        load_fini(&update->load);
    update->step = UPDATE_LOADING;
    load_init(&update->load, &update->server->loader, &update->order.settings,
              update->order.manifest);
}

/* Threads are shared out among the apps of one spec, so that gets only its part of the cores. */
static void take_part_of_cores(struct update *update)
{
    struct spec *spec = &update->load.spec;
    size_t all = spec->app_count;

    APPS_EACH (app, deployments_of(update)) {
        bool stays = !(spec->is_file && app->is_from_file);
        for (size_t i = 0; i < spec->app_count; i++)
            stays &= strcmp(spec->apps[i].name, app->spec.name) != 0;
        all += stays && app->state == APP_ACTIVE;
    }
    spec->cores =
        update->server->loader.spec.cores * (double)spec->app_count / (double)(all + !all);
}

static char *begin_import(struct update *update)
{
    struct server *server = update->server;
    struct spec *spec = &update->load.spec;
    json_t *warning;
    size_t index;

    if (server->state == SERVER_LOADING) {
        loader_configure(&server->loader, spec->manifest);
        update->is_logged =
            !ports_bind_public(server) || !ports_open_admin(server) || !ports_open_agent(server);
        if (update->is_logged)
            return alloc_string("a port cannot be opened");
    }
    if (spec->api_key_file && !server->auth.path)
        return alloc_string("this target sets api_key_file, but the server asks for no key, and "
                            "would serve it to anyone. Start the server again");
    if (!update->has_vacated) {
        difference_list_fixed(&server->loader.spec, spec, update->warnings);
        log_tap(NULL, NULL); /* The result has them. */
        json_array_foreach (update->warnings, index, warning)
            log_warning("%s", json_string_value(warning));
        log_tap(update->client.on_note, update->client.context);
        pass_on_warnings(update, spec->manifest);
    }
    char *error = reuse_descriptions(update);
    if (error || vacates(update, IMPORT_LACKS_HOST))
        return error;
    take_part_of_cores(update);
    if (has_imports(spec))
        log_info("importing %s", update->order.settings.target);
    load_import(&update->load);
    return NULL;
}

static void advance_loading(struct update *update)
{
    struct load *load = &update->load;
    char *error = load_can_import(load) ? begin_import(update) : NULL;

    if (load->state == LOAD_FAILED && load->ran_out_of_gpu_memory && vacates(update, IMPORT_LACKS_GPU))
        return;
    if (!error && load->state == LOAD_FAILED)
        error = alloc_string(load->error);
    if (!error && load->state == LOAD_DONE)
        error = begin_changes(update);
    if (error)
        fail(update, error);
}

/* ---- The line ---- */

static void log_coming(const struct deployment *deployment, double taken_s)
{
    const struct plan_deployment *planned = deployment->planned;

    if (planned->is_canary && plan_lacks_room(planned)) {
        char *why = reason_for_wait(planned, planned->wait);
        log_info("after %.0f s, %s", taken_s, why);
        free(why);
    } else {
        log_info("%s is still loading, after %.0f s: %u of %u replicas awake", deployment->label,
                 taken_s, deployment_awake_replicas(deployment),
                 spec_first_replicas(deployment->spec));
    }
}

static void log_vacating(const struct deployments *deployments, double taken_s)
{
    const struct deployment *streaming = import_room_find_streaming(deployments);

    if (streaming)
        log_info("still waiting, after %.0f s. The old version of %s serves on until its streams "
                 "and WebSockets have ended. To cut them, deploy with --drain-timeout SECONDS",
                 taken_s, streaming->label);
    else
        log_info("still waiting for the old version's requests to end, after %.0f s", taken_s);
}

static void on_progress(uv_timer_t *timer)
{
    struct updates *updates = CONTAINER_OF(timer, struct updates, timer);
    const struct update *update = CONTAINER_OF(updates->all.next, struct update, link);
    double taken_s = units_seconds(uv_hrtime() - update->began_ns);

    if (update->step == UPDATE_LOADING)
        log_info("still importing %s, after %.0f s", update->order.settings.target, taken_s);
    LIST_EACH (deployment, &deployments_of(update)->all, struct deployment, link)
        if (update->step == UPDATE_STARTING && !plan_is_stable(deployment->planned) &&
            find_change(update, deployment->app->name) && !deployment->planned->is_outgoing &&
            app_of(deployment)->state != APP_DRAINING)
            log_coming(deployment, taken_s);
    LIST_EACH (deployment, &deployments_of(update)->all, struct deployment, link)
        if (app_of(deployment)->is_reconfiguring && !runtime_config_is_applied(deployment))
            log_info("%s is still taking its settings, after %.0f s. If it is stuck, press Ctrl-C "
                     "and deploy with --restart",
                     deployment->label, taken_s);
    if (update->step == UPDATE_VACATING)
        log_vacating(deployments_of(update), taken_s);
    uv_timer_set_repeat(timer, units_min(uv_timer_get_repeat(timer) * 3 / 2, PROGRESS_MS_MAX));
}

static void begin_removing(struct update *update)
{
    struct app *app = apps_find(deployments_of(update), update->order.app_name, APP_ACTIVE);

    update->step = UPDATE_REMOVING;
    if (app) {
        add_change(update, change_remove(app));
        commit(update);
    }
}

static void begin(struct update *update)
{
    struct server *server = update->server;

    update->began_ns = uv_hrtime();
    if (update->order.app_name) {
        begin_removing(update);
        return;
    }
    log_tap(update->client.on_note, update->client.context);
    uv_timer_start(&server->updates.timer, on_progress, PROGRESS_MS, PROGRESS_MS);
    begin_loading(update);
}

static void advance(struct update *update)
{
    const char *name = update->order.app_name;

    if (update->step == UPDATE_QUEUED && name &&
        !apps_find_primary(deployments_of(update), name)) {
        update->is_logged = true;
        fail(update, alloc_format("there is no app named %s. `hotdesk status` lists them", name));
        return;
    }
    if (update->step == UPDATE_QUEUED)
        begin(update);
    switch (update->step) {
    case UPDATE_QUEUED:
        break;
    case UPDATE_LOADING:
        advance_loading(update);
        break;
    case UPDATE_VACATING:
        if (import_room_advance(deployments_of(update)))
            begin_loading(update);
        break;
    case UPDATE_STARTING:
        advance_starting(update);
        break;
    case UPDATE_REMOVING:
        if (!apps_find(deployments_of(update), name, APP_DRAINING))
            end(update, describe_result(update));
        break;
    }
}

static void cancel(struct update *update, const char *why)
{
    if (update->step == UPDATE_REMOVING) {
        end(update, describe_result(update));
        return;
    }
    if (update->step != UPDATE_QUEUED && update->server->deployments.has_started)
        log_info("giving up the update from %s: %s", update->order.settings.target, why);
    update->is_logged = true;
    fail(update, alloc_format("the update was given up: %s", why));
}

void updates_advance(struct updates *updates)
{
    LIST_EACH (update, &updates->all, struct update, link)
        if (update->is_abandoned)
            cancel(update, "no one is waiting for it any more");

    struct update *first = LIST_FIRST(&updates->all, struct update, link);
    if (!first)
        return;
    struct deployments *deployments = deployments_of(first);
    size_t count = updates->count;
    enum update_step step = first->step;

    advance(first);
    /* This brings the loop round again, since the next step may be due at once. */
    if (updates->count < count || first->step != step)
        deployments_replan(deployments);
}

void updates_cancel(struct updates *updates)
{
    LIST_EACH (update, &updates->all, struct update, link) {
        if (update->step == UPDATE_STARTING && !update->server->deployments.has_started)
            CHANGES_EACH (change, update)
                change_commit(change);
        cancel(update, "the server is stopping");
    }
}

struct update *update_submit(struct server *server, const struct update_request *order,
                             struct update_client client)
{
    struct updates *updates = &server->updates;

    struct update *update = alloc_resize(NULL, sizeof *update);
    *update = (struct update){
        .server = server, .order = *order, .client = client, .warnings = json_array()};
    if (updates->count++ && client.on_note)
        client.on_note(client.context, "waiting for an earlier update to end");
    list_append(&updates->all, &update->link);
    deployments_replan(&server->deployments);
    return update;
}

void update_abandon(struct update *update)
{
    update->is_abandoned = true;
    update->client.on_note = NULL;
    if (update->step != UPDATE_QUEUED)
        log_tap(NULL, NULL);
    deployments_replan(deployments_of(update));
}

void updates_init(struct updates *updates, uv_loop_t *loop)
{
    *updates = (struct updates){0};
    list_init(&updates->all);
    uv_timer_init(loop, &updates->timer);
}

void updates_fini(struct updates *updates)
{
    updates_cancel(updates);
    uv_close((uv_handle_t *)&updates->timer, NULL);
}
