#include "core/replica.h"

#include "base/alloc.h"
#include "base/log.h"
#include "core/replica_events.h"
#include "core/replica_memory.h"
#include "core/request.h"
#include "core/runtime_config.h"
#include "policy/memory/admission.h"
#include "policy/planner/protection.h"

#include <assert.h>
#include <stdlib.h>

enum { CLOSING_POLL_MS = 5, CLOSING_SLOW_POLL_MS = 50 };
#define CLOSING_SLOW_AFTER_NS SECONDS(2)

/* How long one idleness measurement of a CLOSING replica lasts: short if others want its room. */
#define IDLE_WINDOW_NS MS(25)
#define SURPLUS_IDLE_WINDOW_NS MS(250)

enum { QUIESCE_TIMEOUT_MS = 10000, RESUME_TIMEOUT_MS = 30000, RECOVER_RETRY_MS = 1000 };

/* A failed park is retried after a fixed pause, plus a multiple of the time that it took. */
#define PARK_RETRY_NS SECONDS(2)
#define PARK_RETRY_AFTER_REFUSAL_NS SECONDS(30)
enum { PARK_RETRY_FACTOR = 4 };

static struct replica *replica_of(struct gpu_client *client)
{
    return CONTAINER_OF(client, struct replica, gpu);
}

/* ---- States ---- */

#define FROM(state) (1U << REPLICA_##state)
#define FROM_RANGE(first, last) (2 * FROM(last) - FROM(first))

/* For each state, what the planner calls it, and the states that it may be entered from. */
static const struct {
    enum plan_state plan_state;
    unsigned from;
} STATES[REPLICA_EXITED + 1] = {
    [REPLICA_AWAITING_MEMORY] = {PLAN_STARTING, 0},
    [REPLICA_AWAITING_GPU] = {PLAN_STARTING, FROM(AWAITING_MEMORY)},
    [REPLICA_LAUNCHING] = {PLAN_STARTING, FROM(AWAITING_GPU)},
    [REPLICA_LOADING] = {PLAN_STARTING, FROM(LAUNCHING)},
    [REPLICA_AWAKE] = {PLAN_AWAKE, FROM(LOADING) | FROM(CLOSING) | FROM(PARKING) | FROM(RESTORING) |
                                       FROM(RESUMING)},
    [REPLICA_CLOSING] = {PLAN_PARKING, FROM(AWAKE)},
    [REPLICA_QUIESCING] = {PLAN_PARKING, FROM(CLOSING)},
    [REPLICA_QUIESCED] = {PLAN_PARKING, FROM(QUIESCING)},
    [REPLICA_PARKING] = {PLAN_PARKING, FROM(QUIESCED)},
    [REPLICA_PARKED] = {PLAN_PARKED, FROM(PARKING) | FROM(RESTORING)},
    [REPLICA_RESTORING] = {PLAN_WAKING, FROM(PARKED)},
    [REPLICA_RESUMING] = {PLAN_WAKING, FROM(RESTORING)},
    [REPLICA_DRAINING] = {PLAN_STOPPING, FROM_RANGE(LOADING, RESUMING)},
    [REPLICA_KILLED] = {PLAN_STOPPING, FROM(DRAINING)},
    [REPLICA_EXITED] = {PLAN_STOPPING, FROM_RANGE(AWAITING_MEMORY, KILLED)},
};

bool replica_can_enter(enum replica_state from, enum replica_state to)
{
    return STATES[to].from >> from & 1;
}

enum plan_state replica_plan_state(const struct replica *replica)
{
    return STATES[replica->state].plan_state;
}

/* Claims are allowed even while loading or resuming, so the first need not wait for the core. */
bool replica_may_take_work(const struct replica *replica)
{
    return (replica->state <= REPLICA_AWAKE || replica->state == REPLICA_RESUMING) &&
           admission_is_open(replica->planned) && !replica->has_stale_config;
}

void replica_update_consumers(struct replica *replica)
{
    if (replica->is_open == replica_may_take_work(replica))
        return;
    replica->is_open = !replica->is_open;
    CONSUMERS_EACH (consumer, replica) {
        if (replica->is_open)
            consumer->status->is_closed = false;
        else
            dispatch_close_consumer(consumer);
    }
    if (replica->is_open && replica_is_awake(replica))
        consumers_notify(replica);
}

static void enter(struct replica *replica, enum replica_state state)
{
    enum plan_state before = replica_plan_state(replica);

    assert(replica_can_enter(replica->state, state));
    replica->state = state;
    uv_timer_stop(&replica->timer);
    if (replica_plan_state(replica) == PLAN_STOPPING) {
        plan_on_stopping(replica->planned, uv_hrtime());
        launcher_cancel(&replica->launch);
        replica->gpu.is_stopping = true;
    }
    if (replica_plan_state(replica) != before) {
        replica->since_ns = uv_hrtime();
        CONSUMERS_EACH (consumer, replica)
            uv_timer_stop(&consumer->timer);
        deployment_on_change(replica->deployment);
    }
    replica_update_consumers(replica);
    if (state == REPLICA_AWAKE) {
        runtime_config_sync(replica);
        consumers_notify(replica); /* They may have polled just before claims were allowed. */
    }
}

/* ---- Stopping ---- */

static void on_timer_closed(uv_handle_t *timer)
{
    free(timer);
}

void replica_free(struct replica *replica)
{
    assert(list_empty(&replica->requests));
    if (replica->state != REPLICA_EXITED)
        enter(replica, REPLICA_EXITED);
    consumers_free(replica);
    plan_on_gone(replica->planned);
    process_discard(replica->process);
    list_remove(&replica->link);
    deployment_on_change(replica->deployment);
    memory_scan_soon(&replica->deployment->deployments->scanner);
    free(replica->cancelled);
    free(replica->drain.work);
    free(replica->error);
    uv_close((uv_handle_t *)&replica->timer, on_timer_closed);
}

static void on_gpu_released(struct gpu_client *client, const char *error)
{
    (void)error; /* Memory that stays in use counts as another program's from now on. */
    replica_memory_on_gpu_freed(replica_of(client));
    replica_free(replica_of(client));
}

void replica_on_exit(struct replica *replica, const char *how)
{
    enter(replica, REPLICA_EXITED);
    dispatch_recall(replica->deployment);
    LIST_EACH (request, &replica->requests, struct request, in_replica)
        request_lose_replica(request, how);
    consumers_detach(replica);
    replica->process = NULL;
    if (replica->gpu.gpu_mask)
        gpu_client_release(&replica->gpu, on_gpu_released);
    else
        replica_free(replica);
}

void replica_kill(struct replica *replica)
{
    enter(replica, REPLICA_KILLED);
    process_kill(replica->process);
}

void replica_stop(struct replica *replica, bool is_unfit)
{
    enum replica_state from = replica->state;
    /* A replica whose park has just been refused still has its memory on its GPUs. */
    bool is_parked = from == REPLICA_PARKING
                         ? !replica->gpu.is_intact
                         : from >= REPLICA_QUIESCED && from <= REPLICA_RESTORING;

    replica->drain.is_unfit |= is_unfit;
    if (from >= REPLICA_DRAINING)
        return;
    if (from < REPLICA_LOADING) {
        replica_on_exit(replica, "was stopped before it had a process");
        return;
    }
    /* Entering DRAINING collects claims. A LOADING replica may have some, if "awake" is late. */
    enter(replica, REPLICA_DRAINING);
    if (from == REPLICA_LOADING && list_empty(&replica->requests) &&
        !(replica->must_finish_startup && replica->deployment->deadline_ns != NEVER))
        replica_kill(replica);
    else
        drain_begin(replica, is_parked);
}

/* ---- When a park or a wake fails ---- */

void replica_reopen(struct replica *replica)
{
    if (replica->planned->is_recycling)
        consumers_send_op(replica, "keep_serving");
    enter(replica, REPLICA_AWAKE);
}

/* Makes a replica whose memory is on its GPUs AWAKE, without waiting for it to answer. */
static void resume_now(struct replica *replica)
{
    plan_on_reopened(replica->planned, uv_hrtime());
    consumers_send_op(replica, "resume");
    replica_reopen(replica);
}

static void stop_after_failure(struct replica *replica, const char *verb, const char *error)
{
    struct plan_deployment *planned = replica->deployment->planned;
    bool would_recur = !replica->gpu.is_transient_failure;

    if (would_recur) /* Suspend parking; for ever if replicas keep state that it could lose. */
        plan_on_park_failed(
            planned, planned->resources.keeps_state ? NEVER : uv_hrtime() + PLAN_NO_PARKING_NS);
    replica_add_event(
        replica, "could not be %s: %s. It is stopped instead%s", verb, error,
        would_recur && !planned->resources.keeps_state ? ", as others will be for 10 minutes" : "");
    replica_stop(replica, replica->state != REPLICA_PARKING || !replica->gpu.is_intact);
}

static gpu_done on_recovered;

static void recover(uv_timer_t *timer)
{
    gpu_client_recover(&((struct replica *)timer)->gpu, on_recovered);
}

static void on_recovered(struct gpu_client *client, const char *error)
{
    struct replica *replica = replica_of(client);

    if (replica->state >= REPLICA_DRAINING)
        return;
    if (!error)
        resume_now(replica);
    else if (client->is_transient_failure)
        uv_timer_start(&replica->timer, recover, RECOVER_RETRY_MS, 0);
    else
        stop_after_failure(replica, "kept", error);
}

static void on_park_failed(struct replica *replica, const char *error)
{
    struct plan_deployment *planned = replica->deployment->planned;
    uint64_t now_ns = uv_hrtime();

    if (!protection_must_keep(replica->planned)) {
        stop_after_failure(replica, "parked", error);
        return;
    }
    /* Retry the park rarely: each try pauses serving, and a failed checkpoint may destroy the
     * replica's state. */
    uint64_t pause_ns = replica->gpu.is_transient_failure ? PARK_RETRY_NS
                        : replica->gpu.is_intact          ? PARK_RETRY_AFTER_REFUSAL_NS
                                                          : PLAN_NO_PARKING_NS;
    plan_on_park_failed(planned,
                        now_ns + pause_ns + PARK_RETRY_FACTOR * (now_ns - replica->since_ns));
    replica_add_event(replica, "could not be parked: %s. It keeps its seat", error);
    if (replica->gpu.is_intact)
        resume_now(replica);
    else
        gpu_client_recover(&replica->gpu, on_recovered);
}

static void on_wake_failed(struct replica *replica, const char *error)
{
    if (!protection_must_keep(replica->planned) || !replica->gpu.is_transient_failure) {
        stop_after_failure(replica, "woken", error);
        return;
    }
    replica_add_event(replica, "could not be woken: %s. It will be tried again", error);
    if (replica->gpu.is_intact) {
        plan_on_still_parked(replica->planned, uv_hrtime());
        enter(replica, REPLICA_PARKED);
    } else {
        gpu_client_recover(&replica->gpu, on_recovered);
    }
}

/* ---- Parking ---- */

static void poll_closing(uv_timer_t *timer);
static void on_quiesce_timeout(uv_timer_t *timer);
static void checkpoint(struct replica *replica);
static gpu_done on_parked;

void replica_close(struct replica *replica)
{
    if (replica->state == REPLICA_CLOSING) /* The planner has changed a park into a stop. */
        return;
    enter(replica, REPLICA_CLOSING);
    replica->activity.watched_ns = 0;
    uv_timer_start(&replica->timer, poll_closing, 0, CLOSING_POLL_MS);
}

static void poll_closing(uv_timer_t *timer)
{
    struct replica *replica = (struct replica *)timer;
    struct plan_replica *planned = replica->planned;
    uint64_t now_ns = uv_hrtime();
    uint64_t window_ns = planned->is_surplus ? SURPLUS_IDLE_WINDOW_NS : IDLE_WINDOW_NS;

    if (now_ns - replica->since_ns > CLOSING_SLOW_AFTER_NS)
        uv_timer_set_repeat(timer, CLOSING_SLOW_POLL_MS);
    if (now_ns >= units_after(replica->since_ns, replica->deployment->stream_limit_ns))
        drain_cut_streams(replica, STREAMS_ALL, NULL);
    bool is_idle = planned->ignores_background_work ? list_empty(&replica->requests)
                                                    : activity_is_idle(replica, window_ns, now_ns);
    if (!is_idle && !protection_is_replaced(planned))
        return;

    plan_on_drained(planned);
    if (planned->state != PLAN_PARKING) {
        replica_stop(replica, false);
        return;
    }
    enter(replica, REPLICA_QUIESCING);
    replica->quiesced_count = 0;
    if (planned->ignores_background_work) { /* "quiesce" would wait for that work to end. */
        replica_on_quiesced(replica);
    } else {
        consumers_send_op(replica, "quiesce");
        uv_timer_start(timer, on_quiesce_timeout, QUIESCE_TIMEOUT_MS, 0);
    }
}

/* Parks a replica that has not answered "quiesce", assuming background work, which this pauses. */
static void on_quiesce_timeout(uv_timer_t *timer)
{
    activity_on_work((struct replica *)timer, uv_hrtime());
    replica_on_quiesced((struct replica *)timer);
}

void replica_on_quiesced(struct replica *replica)
{
    enter(replica, REPLICA_QUIESCED);
    checkpoint(replica);
}

static void checkpoint(struct replica *replica)
{
    if (replica->gpu.is_measuring) /* on_gpu_measured() calls this again. */
        return;
    enter(replica, REPLICA_PARKING);
    replica->since_ns = uv_hrtime();
    gpu_client_park(&replica->gpu, on_parked);
}

static void on_parked(struct gpu_client *client, const char *error)
{
    struct replica *replica = replica_of(client);
    uint64_t now_ns = uv_hrtime();

    if (replica->state != REPLICA_PARKING)
        return;
    if (error) {
        on_park_failed(replica, error);
        return;
    }
    replica_memory_on_gpu_freed(replica);
    plan_on_parked(replica->planned, now_ns - replica->since_ns, now_ns);
    enter(replica, REPLICA_PARKED);
}

/* ---- Waking ---- */

static void on_resume_timeout(uv_timer_t *timer)
{
    struct replica *replica = (struct replica *)timer;

    if (protection_must_keep(replica->planned))
        resume_now(replica); /* Its loop may just be busy; health.c will detect a real hang. */
    else
        stop_after_failure(replica, "woken", "it did not answer once its memory was back");
}

static void on_restored(struct gpu_client *client, const char *error)
{
    struct replica *replica = replica_of(client);

    if (replica->state != REPLICA_RESTORING)
        return;
    if (error) {
        on_wake_failed(replica, error);
    } else if (replica->planned->has_background_work) {
        replica->activity.watched_ns = 0;
        resume_now(replica);
    } else {
        enter(replica, REPLICA_RESUMING);
        consumers_send_op(replica, "resume");
        uv_timer_start(&replica->timer, on_resume_timeout, RESUME_TIMEOUT_MS, 0);
    }
}

void replica_wake(struct replica *replica)
{
    enter(replica, REPLICA_RESTORING);
    gpu_client_wake(&replica->gpu, on_restored);
}

/* ---- Starting, last step first ---- */

static void on_gpu_measured(struct gpu_client *client, const char *error)
{
    struct replica *replica = replica_of(client);

    (void)error; /* With no figure from the driver, the plan uses the framework's own. */
    replica_memory_report(replica);
    deployment_on_change(replica->deployment);
    if (replica->state == REPLICA_QUIESCED)
        checkpoint(replica);
}

void replica_on_awake(struct replica *replica)
{
    struct deployment *deployment = replica->deployment;
    uint64_t now_ns = uv_hrtime(), took_ns = now_ns - replica->since_ns;
    bool is_new = replica->state == REPLICA_LOADING;

    if (!is_new && replica->state != REPLICA_RESUMING)
        return;
    CONSUMERS_EACH (consumer, replica)
        log_info(REPLICA_NAME " (pid %d) is awake after %.1f s", deployment->label,
                 consumer->number, replica->process->pid, units_seconds(took_ns));
    replica->must_finish_startup = false;
    plan_on_awake(replica->planned, took_ns + (is_new ? replica->launch.head_start_ns : 0), now_ns);
    metering_read_cpu(replica, false);
    enter(replica, REPLICA_AWAKE);
    deployment_on_awake(deployment, admission_is_open(replica->planned));
    if (is_new && replica->gpu.gpu_mask)
        gpu_client_measure(&replica->gpu, on_gpu_measured);
    if (is_new)
        memory_scan_now(&deployment->deployments->scanner);
}

static void on_launched(struct launch *launch, struct process *process,
                        const struct launch_failure *failure)
{
    struct replica *replica = CONTAINER_OF(launch, struct replica, launch);

    if (!process) {
        replica_report_failed_start(replica, failure->error, failure->is_gpu_memory);
        replica_stop(replica, true);
        return;
    }
    enter(replica, REPLICA_LOADING);
    replica->since_ns = uv_hrtime(); /* A start's time leaves out the template's import. */
    replica->process = process;
    replica->config_version = replica->deployment->config_version;
    gpu_client_set_pid(&replica->gpu, process->pid);
    consumers_start(replica);
}

static void request_process(struct replica *replica)
{
    enter(replica, REPLICA_LAUNCHING);
    launcher_request(replica->deployment->template, &replica->launch);
}

static void on_gpu_turn(struct gpu_client *client, const char *error)
{
    (void)error;
    request_process(replica_of(client));
}

/* Next waits for a turn to load on the GPU, so no replica holds that turn while short of memory. */
void replica_on_memory_available(struct replica *replica)
{
    struct gpu_client *gpu = &replica->gpu;

    enter(replica, REPLICA_AWAITING_GPU);
    if (gpu->gpu_mask &&
        gpu->gpu_mask == launcher_inspect(replica->deployment->template).standby_gpus)
        gpu_client_take_over(gpu);
    else if (gpu->gpu_mask && !gpu_client_request_turn(gpu, on_gpu_turn))
        return;
    request_process(replica);
}

void replica_start(struct deployment *deployment, struct plan_replica *planned)
{
    struct replica *replica = alloc_resize(NULL, sizeof *replica);

    *replica = (struct replica){
        .deployment = deployment,
        .planned = planned,
        .state = REPLICA_AWAITING_MEMORY,
        .since_ns = uv_hrtime(),
        .number = ++deployment->deployments->replicas_started,
        .launch = {.gpu_mask = planned->gpu_mask, .on_process = on_launched},
    };
    uv_timer_init(deployment->deployments->loop, &replica->timer);
    list_init(&replica->consumers);
    list_init(&replica->requests);
    list_append(&deployment->replicas, &replica->link);
    plan_adopt_replica(planned, replica);
    deployment_on_change(deployment);
    if (planned->gpu_mask)
        replica_memory_register_gpu(replica);

    if (!consumers_add(replica)) {
        replica_report_failed_start(replica, "too many of its replicas are still draining", false);
        replica_stop(replica, true);
    } else if (!admission_delays_load(planned)) {
        replica_on_memory_available(replica);
    }
}
