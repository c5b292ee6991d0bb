/* A deployment while it runs: its queue, its replicas, and whether it can take requests. */
#pragma once

#include "core/deployments.h"
#include "core/dispatch.h"
#include "core/metering.h"
#include "http/router.h"
#include "launch/branch.h"
#include "telemetry/batches.h"

struct deployment {
    struct deployments *deployments;
    struct list link, dirty;
    const struct spec_app *app;
    const struct spec_deployment *spec;
    struct plan_deployment *planned;
    const char *label; /* app/Deployment */
    struct router lanes;
    struct template *template;
    struct branch branch;
    struct dispatch dispatch;
    struct batches batches;

    struct list replicas;
    struct consumer **consumers; /* By place in the ring; NULL where it is free. */
    unsigned ring_index_count;
    uint32_t threads; /* That each replica has been told to use. */

    uint64_t loaded_bytes; /* What its newest replica had to itself once loaded. */

    uv_timer_t timer;
    uint64_t deadline_ns;     /* When the server stops waiting for its requests; or NEVER. */
    uint64_t stream_limit_ns; /* See deployment_limit_streams(). */

    /* What a replica has on its fullest GPU once it has loaded, if that has been measured. */
    uint64_t loaded_gpu_bytes;
    bool has_loaded_on_gpu;

    uint32_t failed_starts; /* In a row. */
    char *start_error;      /* Of the last one. */
    bool outgrew_gpus;      /* The last one ran out of GPU memory, and no more room can be made. */
    bool has_started;       /* Its app has been current, so that starts are tried again for ever. */
    bool is_overdue;        /* `deadline_ns` has passed. */
    bool has_given_up;      /* Too many starts failed before `has_started`. */
    bool had_hung_start;    /* Since a replica last started. */
    bool has_logged_admission;

    unsigned config_version; /* Counts the changes of its live settings. */
    char *config_error;      /* Why a replica would not take the last. */

    uint64_t requests, errors;
    struct metering metering;
    unsigned open_handles;
};

/* Makes the `owner` of its `planned`. Returns 0 or a negative errno. */
int deployment_start(struct deployments *deployments, const struct spec_app *app,
                     const struct spec_deployment *spec);

/* As app_reconfigure(). */
void deployment_reconfigure(struct deployment *deployment, const struct spec_deployment *spec);

/* Sets how long streams get on a replica that leaves, or NEVER. That is the drain timeout if the
 * user set one, for this version or for the update that replaces it. */
void deployment_limit_streams(struct deployment *deployment, uint64_t limit_ns);

static inline uint64_t deployment_stream_limit_of(const struct spec_deployment *spec)
{
    return spec->cuts_streams ? spec->drain_timeout_ns : NEVER;
}

void deployment_free(struct deployment *deployment);

/* Its queue or its ring has changed. */
static inline void deployment_mark_dirty(struct deployment *deployment)
{
    list_append_once(&deployment->deployments->dirty, &deployment->dirty);
}

static inline uint32_t deployment_awake_processes(const struct deployment *deployment)
{
    return deployment->planned->counts[PLAN_AWAKE];
}

/* As the user counts them: a process may hold several. */
static inline uint32_t deployment_awake_replicas(const struct deployment *deployment)
{
    return grouping_count_replicas(&deployment->spec->grouping,
                                   deployment_awake_processes(deployment));
}

/* The PSS of all its replicas. */
uint64_t deployment_host_bytes(const struct deployment *deployment);

/* `path` is what follows the route prefix. */
unsigned deployment_lane_for(const struct deployment *deployment, struct bytes path);

/* Whether as many starts in a row have failed as its spec allows. */
bool deployment_has_failed(const struct deployment *deployment);

/* Why it cannot take requests, or NULL if it can. */
const char *deployment_refusal(const struct deployment *deployment);

/* Answers 503 to its waiting requests. */
void deployment_refuse(struct deployment *deployment, bool running_too, const char *why);
void deployment_refuse_as_unavailable(struct deployment *deployment);

/* Starts the time that its requests have left, unless that has begun. Calls from other deployments
 * are spared, since they belong to requests that may have longer. */
void deployment_begin_drain(struct deployment *deployment);

/* For when no more requests can arrive. Its replicas drain once it has no request; or, if it has
 * not been wound down, once none is waiting. */
void deployment_close_if_idle(struct deployment *deployment);

/* Fails all of its requests. */
void deployment_close(struct deployment *deployment);

/* From its replicas. */
void deployment_on_change(struct deployment *deployment);
void deployment_on_awake(struct deployment *deployment, bool is_admitted);
void deployment_on_failed_start(struct deployment *deployment, const char *error,
                                bool is_gpu_memory);

/* Code that has started before may stall once, as on a download, without failing those who wait. */
bool deployment_retries_hung_start(struct deployment *deployment);
