/* Feeds one deployment's meter, and keeps the totals that /metrics shows.
 *
 * A request costs a few additions, and no system call. Replicas' CPU time is read once a slice and
 * the GPUs' figures come with the driver's samples, both only while there are requests. Nothing
 * here has a timer: the watch's drives it. Zeroed means "nothing yet". */
#pragma once

#include "policy/advice/meter.h"
#include "policy/planner/action.h"

#include <jansson.h>

struct deployment;
struct replica;

enum { METERING_STATUSES_MAX = 32 };

struct metering {
    struct meter meter;

    /* Since the deployment began. */
    struct metering_status {
        int status; /* 0 where it is free. The last takes any that find no place. */
        uint64_t count;
    } statuses[METERING_STATUSES_MAX + 1];
    struct histogram latency, queue;
    uint64_t cpu_ns, gpu_ns;
    uint64_t batches, batched; /* As last seen in the deployment's. */

    uint64_t gpu_sampled_ns, loops_watched_ns;
    uint64_t yielded_ms; /* On the loop's clock, so that one plan counts as one turn. */
    char *blocked_at, *rival;

    /* The last time that it lacked room, and how many replicas it had then. */
    enum plan_why limit;
    char *limit_reason;
    uint64_t limit_ns;
    uint32_t limit_present;
};

struct metered_request {
    int status;
    bool is_error;
    uint64_t upload_ns, queue_ns, run_ns;
    uint64_t reader_ns; /* Of the run, that in which its stream waited for its client. */
};

void metering_fini(struct metering *metering);

/* Its queue or its replicas may have changed. */
void metering_observe(struct deployment *deployment, uint64_t now_ns);

void metering_record_request(struct metering *metering, struct metered_request request);
void metering_record_action(const struct plan_action *action);
void metering_record_gpu_sample(struct deployment *deployment);

/* What it used to start or wake is no request's. */
void metering_on_awake(struct replica *replica);

/* A replica's "blocked" message. */
void metering_on_blocked(struct metering *metering, json_t *message);

/* Call it at least once a second. */
void metering_tick(struct deployment *deployment, uint64_t now_ns);

/* Brings every figure up to date, for someone to read. */
void metering_refresh(struct deployment *deployment, uint64_t now_ns);
