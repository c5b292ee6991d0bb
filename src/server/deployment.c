#include "server/deployment.h"

#include "base/alloc.h"
#include "base/log.h"
#include "server/replica.h"
#include "server/request.h"

#include <stdlib.h>

/* What a replica gets for its own shutdown even when its requests used up the drain timeout. */
#define LAST_WORDS_NS SECONDS(2)

void deployment_unsettle(struct deployment *deployment)
{
    list_append_once(&deployment->deployments->unsettled, &deployment->unsettled);
}

void deployment_replan(struct deployment *deployment)
{
    deployment->needs_plan = true;
    deployment_unsettle(deployment);
}

unsigned deployment_lane_for(const struct deployment *deployment, struct bytes path)
{
    struct bytes rest;
    const struct spec_lane *lane = router_find(&deployment->lanes, path, &rest);
    return lane && !rest.size ? (unsigned)(lane - deployment->spec->lanes) : 0;
}

bool deployment_is_ready(const struct deployment *deployment)
{
    return deployment->plan.awake >= plan_target(&deployment->plan.scaling);
}

static bool has_failed(const struct deployment *deployment)
{
    return deployment->failed_starts &&
           deployment->failed_starts >= deployment->spec->start_attempts;
}

const char *deployment_refusal(const struct deployment *deployment)
{
    if (deployment->plan.closed)
        return "the server is stopping";
    if (!deployment->plan.scaling.max_replicas)
        return "it is set to have no replicas";
    if (!deployment->plan.awake && has_failed(deployment))
        return "its replicas fail to start. The server's log says why";
    return NULL;
}

static void refuse_all(struct deployment *deployment, bool running_too)
{
    dispatch_collect(deployment);
    LIST_EACH (job, &deployment->dispatch.queue.by_age, struct job, by_age)
        if (running_too || job->state != JOB_RUNNING)
            request_fail(request_of(job), 503, "%s is unavailable: %s.", deployment->label,
                         deployment_refusal(deployment));
}

/* ---- Starts ---- */

void deployment_note_awake(struct deployment *deployment)
{
    deployment->failed_starts = 0;
    alloc_replace(&deployment->start_error, NULL);
}

void deployment_note_failed_start(struct deployment *deployment, const char *error)
{
    struct deployments *deployments = deployment->deployments;
    bool is_news = !deployment->start_error || strcmp(deployment->start_error, error) != 0;

    if (deployments->has_failed)
        return;
    deployment->failed_starts++;
    alloc_replace(&deployment->start_error, alloc_string(error));
    if (is_news)
        log_error("%s failed to start: %s", deployment->label, error);

    if (deployments->has_started) {
        uint64_t now_ns = uv_hrtime();
        backoff_record(&deployment->plan.backoff, BACKOFF_FAILED_TO_START, now_ns);
        log_info("%s: trying again in %.1f s", deployment->label,
                 units_seconds(deployment->plan.backoff.not_before_ns - now_ns));
    } else if (has_failed(deployment)) {
        if (deployment->failed_starts > 1)
            log_info("giving up on %s after %u attempts", deployment->label,
                     deployment->failed_starts);
        deployments->has_failed = true;
    }
    deployment_replan(deployment);
}

/* ---- The plan ---- */

/* The newest goes first, since it may not even have started. */
static struct replica *choose_to_drain(struct deployment *deployment)
{
    struct replica *chosen = NULL;
    LIST_EACH (replica, &deployment->replicas, struct replica, link)
        if (replica->state != REPLICA_DRAINING)
            chosen = replica;
    return chosen;
}

static void on_timer(uv_timer_t *timer)
{
    deployment_replan(timer->data);
}

static void carry_out_plan(struct deployment *deployment)
{
    uint64_t now_ns = uv_hrtime();
    bool is_overdue = now_ns >= deployment->deadline_ns;

    if (is_overdue)
        deployment->plan.closed = true;
    if (deployment_refusal(deployment))
        refuse_all(deployment, is_overdue);

    while (!deployment->deployments->has_failed) {
        struct plan_action action = plan_next(&deployment->plan, now_ns);
        switch (action.verb) {
        case PLAN_START:
            replica_start(deployment);
            continue;
        case PLAN_DRAIN:
            replica_drain(choose_to_drain(deployment),
                          units_max(deployment->deadline_ns, now_ns + LAST_WORDS_NS));
            continue;
        case PLAN_WAIT:
            break;
        }
        uint64_t due_ns = units_min(action.again_ns, is_overdue ? NEVER : deployment->deadline_ns);
        if (due_ns != NEVER)
            uv_timer_start(&deployment->timer, on_timer, units_ms_until(due_ns, now_ns), 0);
        break;
    }
}

void deployment_wind_down(struct deployment *deployment)
{
    deployment->deadline_ns = units_after(uv_hrtime(), deployment->spec->drain_timeout_ns);
    deployment_replan(deployment);
}

void deployment_close_if_idle(struct deployment *deployment)
{
    if (!deployment->plan.closed && !queue_oldest(&deployment->dispatch.queue)) {
        deployment->plan.closed = true;
        deployment_replan(deployment);
    }
}

void deployments_settle(struct deployments *deployments)
{
    while (!list_empty(&deployments->unsettled)) {
        struct deployment *deployment =
            LIST_FIRST(&deployments->unsettled, struct deployment, unsettled);

        list_remove(&deployment->unsettled);
        if (deployment->needs_plan) {
            deployment->needs_plan = false;
            carry_out_plan(deployment);
        }
        dispatch_settle(deployment);
    }
}

/* ---- Lifetime ---- */

struct deployment *deployment_new(struct deployments *deployments, const struct spec_app *app,
                                  const struct spec_deployment *spec, struct template *template)
{
    struct deployment *deployment = alloc_zeroed(1, sizeof *deployment);
    *deployment = (struct deployment){.deployments = deployments,
                                      .app = app,
                                      .spec = spec,
                                      .template = template,
                                      .plan.scaling = spec->scaling,
                                      .deadline_ns = NEVER};

    int error = dispatch_init(deployment);
    if (error) {
        log_error("cannot make the queue of %s/%s: %s", app->name, spec->name, strerror(-error));
        free(deployment);
        return NULL;
    }
    deployment->label = alloc_format("%s/%s", app->name, spec->name);
    for (const struct spec_lane *lane = spec->lanes; lane < spec->lanes + spec->lane_count; lane++)
        for (size_t i = 0; i < json_array_size(lane->paths); i++)
            router_add(&deployment->lanes, json_string_value(json_array_get(lane->paths, i)),
                       (void *)lane);
    uv_timer_init(deployments->loop, &deployment->timer);
    deployment->timer.data = deployment;
    list_init(&deployment->replicas);
    list_init(&deployment->unsettled);
    list_append(&deployments->all, &deployment->link);
    deployment_replan(deployment);
    return deployment;
}

static void on_timer_closed(uv_handle_t *timer)
{
    struct deployment *deployment = timer->data;
    if (--deployment->open_handles == 0)
        free(deployment);
}

static void deployment_free(struct deployment *deployment)
{
    uv_timer_t *timers[] = {&deployment->timer, &deployment->dispatch.timer};

    LIST_EACH (replica, &deployment->replicas, struct replica, link)
        replica_free(replica);
    ring_fini(&deployment->dispatch.ring);
    router_fini(&deployment->lanes);
    free(deployment->places);
    free(deployment->start_error);
    free(deployment->label);
    deployment->open_handles = COUNT_OF(timers);
    for (size_t i = 0; i < COUNT_OF(timers); i++)
        uv_close((uv_handle_t *)timers[i], on_timer_closed);
}

void deployments_init(struct deployments *deployments, uv_loop_t *loop,
                      struct access_log *access_log)
{
    *deployments = (struct deployments){.loop = loop, .access_log = access_log};
    list_init(&deployments->all);
    list_init(&deployments->unsettled);
}

void deployments_fini(struct deployments *deployments)
{
    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        deployment_free(deployment);
    table_fini(&deployments->requests);
}
