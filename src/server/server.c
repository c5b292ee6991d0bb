#include "server/server.h"

#include "admin/admin.h"
#include "admin/control.h"
#include "base/log.h"
#include "base/relay.h"
#include "core/replica.h"
#include "machine/cores.h"
#include "server/ports.h"

#include <sched.h>
#include <stdlib.h>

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
    updates_fini(&server->updates);
    reload_fini(&server->reload);
    listener_flush(&server->control);
    listener_flush(&server->ingress.listener); /* Those who waited for a failed start hear of it. */
    ingress_fini(&server->ingress);
    listener_fini(&server->calls);
    listener_fini(&server->admin);
    listener_fini(&server->control);
    history_fini(&server->history);
    deployments_fini(&server->deployments);
    loader_fini(&server->loader);
    uv_close((uv_handle_t *)&server->before_sleep, NULL);
    uv_close((uv_handle_t *)&server->spinner, NULL);
    uv_close((uv_handle_t *)&server->timer, NULL);

    /* Still caught, so that one more cannot end us before the keeper has cleaned up. */
    for (size_t i = 0; i < COUNT_OF(server->signals); i++)
        uv_unref((uv_handle_t *)&server->signals[i]);
}

/* ---- Starting ---- */

static void on_gpu_sample(struct gpus *gpus)
{
    deployments_on_gpu_sample(&CONTAINER_OF(gpus, struct server, loader.gpus)->deployments);
}

static void on_first_update(void *context, const struct update *update, json_t *result)
{
    struct server *server = context;

    (void)update;
    if (server->state >= SERVER_DRAINING)
        return;
    if (json_object_get(result, "error")) {
        server->has_failed = true;
        return;
    }
    if (list_empty(&server->deployments.apps))
        log_info("listening at %s, with no app yet", server->url);
    else
        log_info("ready at %s after %.1f s", server->url, uptime_s(server));
    server->state = SERVER_SERVING;
    server->deployments.has_started = true;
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
    updates_cancel(&server->updates);
    listener_drain(&server->ingress.listener);
    LIST_EACH (deployment, &server->deployments.all, struct deployment, link) {
        longest_ns = units_max(longest_ns, deployment->spec->drain_timeout_ns);
        unfinished += deployment->dispatch.queue.waiting + deployment->dispatch.queue.running;
    }
    uv_timer_start(&server->timer, on_drain_overdue,
                   units_ms_until(units_after(longest_ns, LAST_REPLIES_NS), 0), 0);
    if (unfinished)
        log_info("stopping once %lu request%s finished. Press Ctrl-C again to stop now", unfinished,
                 unfinished == 1 ? " has" : "s have");
    else
        log_info("stopping. Press Ctrl-C again to stop now");
}

static bool has_drained(struct server *server)
{
    const struct connection_group *connections = &server->ingress.listener.connections;

    return apps_wind_down(&server->deployments, !connections->uploading) &&
           (!connections->count || server->is_overdue);
}

static void on_signal(uv_signal_t *handle, int number)
{
    struct server *server = handle->data;

    (void)number;
    server->stop_requests++;
}

/* ---- The loop ---- */

static void settle(struct server *server)
{
    /* Replicas are woken first, so that they work while we write. */
    do
        deployments_flush(&server->deployments);
    while (listener_flush(&server->calls) || listener_flush(&server->ingress.listener));
    listener_flush(&server->admin);
    listener_flush(&server->control);
    access_log_flush(&server->access_log);
}

/* Returns the exit status once it is time to stop, and until then -1. */
static int advance(struct server *server)
{
    if (server->stop_requests > 1) {
        log_warning("stopping now, without waiting for requests or replicas");
        LIST_EACH (deployment, &server->deployments.all, struct deployment, link)
            LIST_EACH (replica, &deployment->replicas, struct replica, link)
                drain_log_unfinished(replica);
        return EXIT_FAILURE;
    }
    if (server->stop_requests && server->state != SERVER_DRAINING && agent_drain(&server->agent))
        begin_draining(server);

    do {
        settle(server);
        if (server->loader.is_broken)
            return EXIT_FAILURE;
        updates_advance(&server->updates);
        if (server->has_failed)
            return EXIT_FAILURE;
        if (server->state != SERVER_DRAINING)
            apps_advance(&server->deployments);
        if (server->state == SERVER_DRAINING && has_drained(server))
            return EXIT_SUCCESS;
    } while (listener_flush(&server->control) || !deployments_are_flushed(&server->deployments));
    return -1;
}

/* The kernel often queues the process that we woke behind us. */
static void on_spin(uv_idle_t *handle)
{
    (void)handle;
    sched_yield();
}

static void spin_or_sleep(struct server *server)
{
    if (server->has_second_core && server->loader.spec.cores >= 2 &&
        busy_poll_is_wanted(&server->spin, server->deployments.requests.items, uv_hrtime()))
        uv_idle_start(&server->spinner, on_spin);
    else
        uv_idle_stop(&server->spinner);
}

static void before_sleep(uv_prepare_t *handle)
{
    struct server *server = handle->data;
    int exit_status = advance(server);

    if (exit_status >= 0)
        stop(server, exit_status);
    else
        spin_or_sleep(server);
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
    history_init(&server->history, &server->deployments);
    ingress_init(&server->ingress, &server->deployments);
    agent_init(&server->agent, &server->loop, &server->ingress);
    listener_init(&server->admin, &server->loop, &admin_handler, server);
    control_init(&server->control, &server->loop, server);
    updates_init(&server->updates, &server->loop);
    reload_init(&server->reload, server);
    server->loader.gpus.on_sample = on_gpu_sample;
    uv_timer_init(&server->loop, &server->timer);
    server->has_second_core = cores_available() >= 2;
    uv_idle_init(&server->loop, &server->spinner);
    uv_prepare_init(&server->loop, &server->before_sleep);
    server->timer.data = server->before_sleep.data = server;
    uv_prepare_start(&server->before_sleep, before_sleep);
    ports_open_control(server);
    ports_open_calls(server);
    update_submit(server, &(struct update_request){.settings = *server->settings},
                  (struct update_client){.on_end = on_first_update, .context = server});
}

int server_run(const struct settings *settings)
{
    /* Static, because its signal handlers last as long as the process. */
    static struct server server;

    server = (struct server){.settings = settings, .began_ns = uv_hrtime()};
    ports_name_server(&server);
    relay_start();
    int error = uv_loop_init(&server.loop);
    if (error)
        log_error("cannot make an event loop: %s", uv_strerror(error));
    if (error || loader_init(&server.loader, &server.loop, settings))
        return EXIT_FAILURE;

    log_start();
    access_log_init(&server.access_log);
    start(&server);
    uv_run(&server.loop, UV_RUN_DEFAULT);
    relay_stop();
    access_log_fini(&server.access_log);
    log_stop();
    auth_fini(&server.auth);
    free(server.url);
    free(server.control_path);
    return server.exit_status;
}
