#include "server/server.h"

#include "base/log.h"
#include "policy/pressure.h"
#include "server/admin.h"
#include "server/needs.h"
#include "server/ports.h"

#include <stdlib.h>

enum { PROGRESS_MS = 5000, PROGRESS_MS_MAX = 60000 };

/* Beyond the longest drain timeout, for the last replies to leave. */
#define LAST_REPLIES_NS MS(500)

const char *server_state_name(enum server_state state)
{
    switch (state) {
    case SERVER_LOADING:
    case SERVER_STARTING:
        return "starting";
    case SERVER_SERVING:
        return "serving";
    case SERVER_DRAINING:
    case SERVER_STOPPED:
        break;
    }
    return "stopping";
}

static double uptime_s(const struct server *server)
{
    return units_seconds(uv_hrtime() - server->began_ns);
}

static void stop(struct server *server, int exit_status)
{
    server->state = SERVER_STOPPED;
    server->exit_status = exit_status;
    agent_fini(&server->agent);
    front_fini(&server->front);
    listener_fini(&server->calls);
    listener_fini(&server->admin);
    listener_fini(&server->control);
    deployments_fini(&server->deployments);
    loader_fini(&server->loader);
    uv_close((uv_handle_t *)&server->before_sleep, NULL);
    uv_close((uv_handle_t *)&server->timer, NULL);

    /* Still caught, so that one more cannot end us before the keeper has cleaned up. */
    for (size_t i = 0; i < COUNT_OF(server->signals); i++)
        uv_unref((uv_handle_t *)&server->signals[i]);
}

/* ---- Starting ---- */

static void on_progress(uv_timer_t *timer)
{
    struct server *server = timer->data;

    if (server->state == SERVER_LOADING)
        log_info("still importing %s, after %.0f s", server->settings->target, uptime_s(server));
    LIST_EACH (deployment, &server->deployments.all, struct deployment, link)
        if (!plan_is_settled(deployment->planned))
            log_info(
                "%s is still loading, after %.0f s: %u of %u replicas awake", deployment->label,
                uptime_s(server),
                grouping_count_replicas(&deployment->spec->grouping, deployment_awake(deployment)),
                spec_first_replicas(deployment->spec));
    uv_timer_set_repeat(timer, units_min(uv_timer_get_repeat(timer) * 3 / 2, PROGRESS_MS_MAX));
}

static void on_gpu_sample(struct gpus *gpus)
{
    deployments_note_gpu_sample(&CONTAINER_OF(gpus, struct server, loader.gpus)->deployments);
}

static bool start_deployments(struct server *server)
{
    struct templates *templates = &server->loader.templates;
    const struct spec *spec = &server->loader.spec;

    char *error = needs_check(&server->loader.plan, spec, &server->loader.gpus);
    if (error) {
        log_error("%s", error);
        free(error);
        return false;
    }
    for (const struct spec_app *app = spec->apps; app < spec->apps + spec->app_count; app++) {
        for (size_t i = 0; i < app->deployment_count; i++) {
            const struct spec_deployment *wanted = &app->deployments[i];
            if (!deployment_new(&server->deployments, app, wanted,
                                templates_use(templates, app, wanted)))
                return false;
        }
    }
    templates_drop_unused(templates);
    front_route(&server->front);
    server->loader.gpus.on_sample = on_gpu_sample;
    survey_now(&server->deployments.survey);
    server->state = SERVER_STARTING;
    return !spec->opens_early || ports_open_public(server);
}

static bool advance_loading(struct server *server)
{
    if (loader_can_import(&server->loader)) {
        if (!ports_bind_public(server) || !ports_open_admin(server) || !ports_open_agent(server))
            return false;
        log_info("importing %s", server->settings->target);
        loader_import(&server->loader);
    }
    return server->loader.state != LOADER_DONE || start_deployments(server);
}

static bool has_room_for_each(struct server *server)
{
    LIST_EACH (deployment, &server->deployments.all, struct deployment, link) {
        char *error =
            pressure_check_one_fits(deployment->planned, server->deployments.survey.others_bytes);
        if (error) {
            log_error("%s", error);
            free(error);
            return false;
        }
    }
    return true;
}

static bool advance_starting(struct server *server)
{
    LIST_EACH (deployment, &server->deployments.all, struct deployment, link)
        if (!plan_is_settled(deployment->planned) ||
            (deployment_awake(deployment) && !deployment->planned->is_measured))
            return true;
    if (!has_room_for_each(server) || !ports_open_public(server))
        return false;

    LIST_EACH (deployment, &server->deployments.all, struct deployment, link) {
        const struct spec_app *app = deployment->app;
        if (deployment->template->obstacle && deployment->spec->scaling.max_replicas > 1)
            log_info("%s runs in fresh processes, which share less memory, because %s",
                     deployment->label, deployment->template->obstacle);
        if (deployment->spec == app->deployments && app->route_prefix && *app->route_prefix)
            log_info("%s is at %s%s", app->name, server->url, app->route_prefix);
        /* Not sooner: what an import holds before it has a seat would read as someone else's. */
        if (deployment->planned->needs.gpus)
            gpus_watch(&server->loader.gpus);
    }
    log_info("ready at %s after %.1f s", server->url, uptime_s(server));
    templates_drop_spares(&server->loader.templates, false);
    server->state = SERVER_SERVING;
    server->deployments.has_started = true;
    uv_timer_stop(&server->timer);
    return true;
}

/* ---- Draining ---- */

static void on_drain_overdue(uv_timer_t *timer)
{
    struct server *server = timer->data;
    server->is_overdue = true;
}

static void begin_draining(struct server *server)
{
    uint64_t longest_ns = 0, unfinished = 0;

    server->state = SERVER_DRAINING;
    listener_drain(&server->front.listener);
    LIST_EACH (deployment, &server->deployments.all, struct deployment, link) {
        deployment_wind_down(deployment);
        longest_ns = units_max(longest_ns, deployment->spec->drain_timeout_ns);
        unfinished += deployment->dispatch.queue.waiting + deployment->dispatch.queue.running;
    }
    uv_timer_start(&server->timer, on_drain_overdue,
                   units_ms_until(units_after(longest_ns, LAST_REPLIES_NS), 0), 0);
    if (unfinished)
        log_info("stopping once %lu request%s finished. Press Ctrl-C again to stop now", unfinished,
                 unfinished == 1 ? " has" : "s have");
    else
        log_info("stopping");
}

static bool has_drained(struct server *server)
{
    const struct connection_group *connections = &server->front.listener.connections;
    bool has_replicas = false;

    LIST_EACH (deployment, &server->deployments.all, struct deployment, link) {
        if (!connections->uploading)
            deployment_close_if_idle(deployment);
        has_replicas |= !deployment->planned->is_closed || !list_empty(&deployment->replicas);
    }
    return !has_replicas && (!connections->count || server->is_overdue);
}

static void on_signal(uv_signal_t *handle, int number)
{
    struct server *server = handle->data;

    (void)number;
    server->signals_seen++;
}

/* ---- The loop ---- */

static void settle(struct server *server)
{
    /* Replicas are woken first, so that they work while we write. */
    do
        deployments_settle(&server->deployments);
    while (listener_settle(&server->calls) || listener_settle(&server->front.listener));
    listener_settle(&server->admin);
    listener_settle(&server->control);
    access_log_flush(&server->access_log);
}

/* Returns the exit status once it is time to stop, and until then -1. */
static int advance(struct server *server)
{
    if (server->state == SERVER_LOADING && !advance_loading(server))
        return EXIT_FAILURE;
    if (server->signals_seen > 1) {
        log_warning("stopping now, without waiting for requests or replicas");
        return EXIT_FAILURE;
    }
    if (server->signals_seen && server->state != SERVER_DRAINING && agent_leave(&server->agent))
        begin_draining(server);

    do {
        settle(server);
        if (server->loader.state == LOADER_FAILED || server->deployments.has_failed)
            return EXIT_FAILURE;
        if (server->state == SERVER_STARTING && !advance_starting(server))
            return EXIT_FAILURE;
        if (server->state == SERVER_DRAINING && has_drained(server))
            return EXIT_SUCCESS;
    } while (!deployments_are_settled(&server->deployments));
    return -1;
}

static void before_sleep(uv_prepare_t *handle)
{
    struct server *server = handle->data;
    int exit_status = advance(server);

    if (exit_status >= 0)
        stop(server, exit_status);
}

static void start(struct server *server)
{
    static const int stop_signals[] = {SIGTERM, SIGINT, SIGHUP};
    struct sigaction hangup;

    sigaction(SIGHUP, NULL, &hangup);
    for (size_t i = 0; i < COUNT_OF(server->signals); i++) {
        uv_signal_init(&server->loop, &server->signals[i]);
        server->signals[i].data = server;
        if (stop_signals[i] != SIGHUP || hangup.sa_handler != SIG_IGN) /* As under nohup. */
            uv_signal_start(&server->signals[i], on_signal, stop_signals[i]);
    }
    deployments_init(&server->deployments, &server->loop, &server->loader, &server->access_log);
    front_init(&server->front, &server->deployments);
    agent_init(&server->agent, &server->loop, &server->front);
    listener_init(&server->admin, &server->loop, &admin_handler, server);
    listener_init(&server->control, &server->loop, &admin_handler, server);
    uv_timer_init(&server->loop, &server->timer);
    uv_prepare_init(&server->loop, &server->before_sleep);
    server->timer.data = server->before_sleep.data = server;
    uv_timer_start(&server->timer, on_progress, PROGRESS_MS, PROGRESS_MS);
    uv_prepare_start(&server->before_sleep, before_sleep);
    ports_open_control(server);
    ports_open_calls(server);
}

int server_run(const struct settings *settings)
{
    /* Static, because its signal handlers last as long as the process. */
    static struct server server;

    server = (struct server){.settings = settings, .began_ns = uv_hrtime()};
    ports_name_server(&server);
    int error = uv_loop_init(&server.loop);
    if (error)
        log_error("cannot make an event loop: %s", uv_strerror(error));
    if (error || loader_init(&server.loader, &server.loop, settings))
        return EXIT_FAILURE;

    log_start();
    access_log_init(&server.access_log);
    start(&server);
    uv_run(&server.loop, UV_RUN_DEFAULT);
    access_log_fini(&server.access_log);
    log_stop();
    free(server.url);
    free(server.control_path);
    return server.exit_status;
}
