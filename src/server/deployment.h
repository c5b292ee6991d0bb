/* A deployment while it runs: its queue, its replicas, and the carrying out of the plan for them.
 *
 * Callbacks only record what happened and call deployment_unsettle(). Starting, draining and waking
 * happen in deployments_settle(), before the loop sleeps. */
#pragma once

#include "base/table.h"
#include "http/router.h"
#include "server/dispatch.h"
#include "server/template.h"

/* What all deployments share. */
struct deployments {
    uv_loop_t *loop;
    struct list all, unsettled;
    struct table requests;
    struct access_log *access_log;
    uint64_t replicas_started;
    bool has_started; /* Until then, a deployment that fails ends the server. */
    bool has_failed;
};

struct deployment {
    struct deployments *deployments;
    struct list link, unsettled;
    const struct spec_app *app;
    const struct spec_deployment *spec;
    char *label; /* app/Deployment */
    struct router lanes;
    struct template *template;
    struct dispatch dispatch;

    struct list replicas;
    struct replica **places; /* By place in the ring; NULL where it is free. */
    unsigned place_count;

    struct plan_deployment plan;
    bool needs_plan;
    uv_timer_t timer;     /* For the plan, and for `deadline_ns`. */
    uint64_t deadline_ns; /* When the server stops waiting for its requests; or NEVER. */

    uint32_t failed_starts; /* In a row. */
    char *start_error;      /* Of the last one. */
    uint64_t requests, errors;
    unsigned open_handles;
};

void deployments_init(struct deployments *deployments, uv_loop_t *loop,
                      struct access_log *access_log);
void deployments_settle(struct deployments *deployments);

/* Kills the replicas. Every request must have ended. */
void deployments_fini(struct deployments *deployments);

/* Returns NULL, having logged why, on failure. */
struct deployment *deployment_new(struct deployments *deployments, const struct spec_app *app,
                                  const struct spec_deployment *spec, struct template *template);

void deployment_unsettle(struct deployment *deployment);
void deployment_replan(struct deployment *deployment);

/* `path` is what follows the route prefix. */
unsigned deployment_lane_for(const struct deployment *deployment, struct bytes path);

bool deployment_is_ready(const struct deployment *deployment);

/* Why it cannot take requests, or NULL if it can. */
const char *deployment_refusal(const struct deployment *deployment);

/* Starts the time that its requests have left. Close it once no more can arrive: it then drains
 * its replicas as soon as it has no request. */
void deployment_wind_down(struct deployment *deployment);
void deployment_close_if_idle(struct deployment *deployment);

/* From its replicas. */
void deployment_note_awake(struct deployment *deployment);
void deployment_note_failed_start(struct deployment *deployment, const char *error);
