#include "rollout/rollout.h"

#include "base/alloc.h"
#include "base/log.h"
#include "core/runtime_config.h"
#include "policy/planner/reason.h"
#include "rollout/import_room.h"
#include "rollout/update.h"

#include <stdlib.h>

enum { PROGRESS_MS = 5000, PROGRESS_MS_MAX = 60000 };

/* ---- Progress messages for a slow update ---- */

static void log_starting(const struct deployment *deployment, double taken_s)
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

static void log_making_room(const struct deployments *deployments, double taken_s)
{
    const struct deployment *streaming = import_room_find_streaming(deployments);

    if (streaming)
        log_info("still waiting, after %.0f s. The old version of %s serves on until its streams "
                 "and WebSockets have ended. To cut them, deploy with --drain-timeout SECONDS",
                 taken_s, streaming->label);
    else
        log_info("still waiting for the old version's requests to end, after %.0f s", taken_s);
}

static void on_progress_due(uv_timer_t *timer)
{
    struct rollout *rollout = CONTAINER_OF(timer, struct rollout, progress_timer);
    const struct update *update = CONTAINER_OF(rollout->updates.next, struct update, link);
    double taken_s = units_seconds(uv_hrtime() - update->began_ns);

    if (update->step == UPDATE_LOADING)
        log_info("still importing %s, after %.0f s", update->request.settings.target, taken_s);
    if (update->step == UPDATE_MAKING_ROOM)
        log_making_room(rollout->deployments, taken_s);
    LIST_EACH (deployment, &rollout->deployments->all, struct deployment, link) {
        if (update->step == UPDATE_STARTING && !plan_is_stable(deployment->planned) &&
            update_find_change(update, deployment->app->name) &&
            !deployment->planned->is_outgoing && app_of(deployment)->state != APP_DRAINING)
            log_starting(deployment, taken_s);
        if (app_of(deployment)->is_reconfiguring && !runtime_config_is_applied(deployment))
            log_info("%s is still taking its settings, after %.0f s. If it is stuck, press Ctrl-C "
                     "and deploy with --restart",
                     deployment->label, taken_s);
    }
    uv_timer_set_repeat(timer, units_min(uv_timer_get_repeat(timer) * 3 / 2, PROGRESS_MS_MAX));
}

/* ---- The queue ---- */

/* Gives the client the result of an update that has ended, and frees the update. */
static void finish(struct rollout *rollout, struct update *update)
{
    if (update->step != UPDATE_QUEUED) {
        log_tap(NULL, NULL);
        uv_timer_stop(&rollout->progress_timer);
    }
    if (update->client.on_end)
        update->client.on_end(update->client.context, update->result);
    list_remove(&update->link);
    rollout->update_count--;
    update_free(update);
}

void rollout_advance(struct rollout *rollout)
{
    LIST_EACH (update, &rollout->updates, struct update, link) {
        if (!update->client.on_end) {
            update_cancel(update, "no one is waiting for it any more");
            finish(rollout, update);
        }
    }

    struct update *first = LIST_FIRST(&rollout->updates, struct update, link);
    if (!first)
        return;
    enum update_step step = first->step;
    if (step == UPDATE_QUEUED && !first->request.app_name) {
        log_tap(first->client.on_log, first->client.context);
        uv_timer_start(&rollout->progress_timer, on_progress_due, PROGRESS_MS, PROGRESS_MS);
    }
    update_advance(first);
    /* Asking for a plan keeps the loop from sleeping, since the next step may be due at once. */
    if (first->result || first->step != step)
        deployments_replan(rollout->deployments);
    if (first->result)
        finish(rollout, first);
}

void rollout_stop(struct rollout *rollout)
{
    rollout->is_stopping = true;
    LIST_EACH (update, &rollout->updates, struct update, link) {
        update_cancel(update, "the server is stopping");
        finish(rollout, update);
    }
}

struct update *rollout_submit(struct rollout *rollout, const struct update_request *request,
                              struct update_client client)
{
    struct update *update = alloc_resize(NULL, sizeof *update);

    *update = (struct update){.rollout = rollout,
                              .deployments = rollout->deployments,
                              .request = *request,
                              .client = client,
                              .warnings = json_array()};
    if (rollout->update_count++ && client.on_log)
        client.on_log(client.context, "waiting for an earlier update to end");
    list_append(&rollout->updates, &update->link);
    deployments_replan(rollout->deployments);
    return update;
}

void rollout_abandon(struct update *update)
{
    update->client = (struct update_client){0};
    if (update->step != UPDATE_QUEUED)
        log_tap(NULL, NULL);
    deployments_replan(update->deployments);
}

void rollout_init(struct rollout *rollout, const struct settings *settings, struct ingress *ingress)
{
    *rollout = (struct rollout){settings, ingress->deployments, ingress};
    list_init(&rollout->updates);
    uv_timer_init(rollout->deployments->loop, &rollout->progress_timer);
}

void rollout_fini(struct rollout *rollout)
{
    rollout_stop(rollout);
    uv_close((uv_handle_t *)&rollout->progress_timer, NULL);
}
