#include "core/replica.h"

#include "base/alloc.h"
#include "base/log.h"
#include "core/hang.h"
#include "core/health.h"
#include "core/request.h"
#include "core/runtime_config.h"
#include "core/seat.h"
#include "policy/memory/admission.h"

#include <assert.h>
#include <stdlib.h>

static struct events *events_of(const struct replica *replica)
{
    return &replica->deployment->deployments->events;
}

void replica_follow_plan(struct replica *replica)
{
    replica->state = replica->planned->state;
    replica->since_ns = uv_hrtime();
    uv_timer_stop(&replica->timer);
    CONSUMERS_EACH (consumer, replica)
        uv_timer_stop(&consumer->timer);
    deployment_on_change(replica->deployment);
}

uint32_t replica_running(const struct replica *replica)
{
    uint32_t running = 0;
    CONSUMERS_EACH (consumer, replica)
        running += consumer_running(consumer);
    return running;
}

void replica_note_measured(struct replica *replica)
{
    if (replica->is_scanned && !replica->is_measuring)
        plan_on_measured(replica->deployment->planned, seat_settle_bytes(replica),
                           replica->planned->footprint.loaded_bytes);
}

/* ---- Leaving ---- */

static void on_timer_closed(uv_handle_t *timer)
{
    free(timer);
}

void replica_free(struct replica *replica)
{
    assert(list_empty(&replica->requests));
    CONSUMERS_EACH (consumer, replica)
        user_metrics_remove_replica(&replica->deployment->deployments->user_metrics, consumer->number);
    consumers_free(replica);
    plan_on_gone(replica->planned);
    process_discard(replica->process);
    list_remove(&replica->order.link);
    list_remove(&replica->link);
    deployment_on_change(replica->deployment);
    memory_scan_soon(&replica->deployment->deployments->scanner);
    free(replica->cancelled);
    free(replica->leaving.work);
    free(replica->error);
    uv_close((uv_handle_t *)&replica->timer, on_timer_closed);
}

static void enter_stopping(struct replica *replica)
{
    plan_on_stopping(replica->planned, uv_hrtime());
    replica_follow_plan(replica);
    seat_note_leaving(replica);
}

void replica_stop(struct replica *replica, bool is_unfit)
{
    bool can_drain = replica->state != PLAN_STARTING ||
                     (replica->holds_stop && replica->deployment->deadline_ns != NEVER);

    /* One that is just coming up may have claimed before we heard that it is awake. */
    if (replica->process && !can_drain) {
        consumers_close(replica);
        dispatch_collect(replica->deployment);
        can_drain = !list_empty(&replica->requests);
    }
    enter_stopping(replica);
    list_remove(&replica->order.link);
    if (!replica->process)
        seat_release(replica);
    else if (can_drain)
        drain_begin(replica, is_unfit);
    else
        process_kill(replica->process);
}

static void note_loss(struct replica *replica)
{
    uint64_t now_ns = uv_hrtime();
    bool is_proven = replica->answered || now_ns - replica->since_ns > BACKOFF_PROVEN_NS;

    backoff_record(&replica->deployment->planned->backoff,
                   is_proven ? BACKOFF_CRASHED_PROVEN : BACKOFF_CRASHED, now_ns);
}

static void replace(struct replica *replica, const char *why, bool is_unfit)
{
    events_add(events_of(replica),
               alloc_format(REPLICA_NAME " %s, and is draining", REPLICA_NAME_ARGS(replica), why));
    note_loss(replica);
    replica_stop(replica, is_unfit);
}

void replica_retire(struct replica *replica, const char *why)
{
    replace(replica, why, true);
}

static void note_failed_start(struct replica *replica, const char *error, bool is_gpu_memory)
{
    if (is_gpu_memory && plan_on_out_of_memory(replica->planned))
        events_add(
            events_of(replica),
            alloc_format(REPLICA_NAME " ran out of GPU memory as it loaded, and will try "
                                      "again with at least %s",
                         REPLICA_NAME_ARGS(replica),
                         units_show_bytes(replica->deployment->planned->failed_gpu_bytes).text));
    else
        deployment_on_failed_start(replica->deployment, error, is_gpu_memory);
}

/* Its template died first, which says nothing against code that has started before. */
static bool was_never_forked(const struct replica *replica)
{
    const struct deployment *deployment = replica->deployment;
    return !replica->process->pid && !deployment->template->obstacle && deployment->has_started;
}

static void on_process_exit(void *owner, const char *how)
{
    struct replica *replica = owner;

    consumers_hear_out(replica);
    const char *error = replica->error;
    if (replica->state == PLAN_STARTING && was_never_forked(replica)) {
        note_loss(replica);
    } else if (replica->state == PLAN_STARTING &&
               replica->config_version != replica->deployment->config_version) {
        log_info(REPLICA_NAME " failed to start with settings that have changed since",
                 REPLICA_NAME_ARGS(replica));
    } else if (replica->state == PLAN_STARTING && replica->leaving.has_hung && error &&
               deployment_forgives_hung_start(replica->deployment)) {
        events_add(events_of(replica), alloc_format(REPLICA_NAME " is tried again: %s",
                                                    REPLICA_NAME_ARGS(replica), error));
    } else if (replica->state == PLAN_STARTING) {
        char *silent = alloc_format("its process %s", how);
        note_failed_start(replica, error ? error : silent, replica->ran_out_of_gpu_memory);
        free(silent);
    } else if (replica->state != PLAN_STOPPING) {
        events_add(events_of(replica),
                   alloc_format(REPLICA_NAME " (pid %d) %s", REPLICA_NAME_ARGS(replica),
                                replica->process->pid, how));
        runtime_config_on_replica_lost(replica, how);
        note_loss(replica);
    }
    if (error && replica->state != PLAN_STARTING)
        log_error(REPLICA_NAME " failed%s: %s", REPLICA_NAME_ARGS(replica),
                  replica->state == PLAN_STOPPING ? " as it shut down" : "", error);

    enter_stopping(replica);
    dispatch_recall(replica->deployment);
    LIST_EACH (request, &replica->requests, struct request, in_replica)
        request_lose_replica(request, how);
    consumers_give_up_places(replica);
    replica->process = NULL;
    seat_release(replica);
}

/* ---- Hearing ---- */

static void on_awake(struct replica *replica)
{
    struct deployment *deployment = replica->deployment;
    uint64_t now_ns = uv_hrtime(), took_ns = now_ns - replica->since_ns;
    bool is_new = replica->state == PLAN_STARTING;

    CONSUMERS_EACH (consumer, replica)
        log_info(REPLICA_NAME " (pid %d) is awake after %.1f s", deployment->label,
                 consumer->number, replica->process->pid, units_seconds(took_ns));
    replica->holds_stop = false;
    plan_on_awake(replica->planned, took_ns + (is_new ? replica->order.head_start_ns : 0),
                    now_ns);
    replica_follow_plan(replica);
    deployment_on_awake(deployment);
    metering_on_awake(replica);
    runtime_config_sync(replica);
    consumers_notify(replica); /* It may have looked just before its admission. */
    if (replica->awaits_admission && !deployment->has_told_of_holding) {
        deployment->has_told_of_holding = true;
        events_add(events_of(replica),
                   alloc_format("%s keeps some replicas from requests until the first has shown "
                                "how much memory they take",
                                deployment->label));
    }
    if (is_new) {
        seat_measure(replica);
        memory_scan_now(&deployment->deployments->scanner);
    }
}

static void on_out_of_gpu_memory(struct replica *replica)
{
    if (plan_on_out_of_memory(replica->planned)) {
        events_add(events_of(replica),
                   alloc_format(REPLICA_NAME " ran out of GPU memory, and is given more room",
                                REPLICA_NAME_ARGS(replica)));
        deployment_on_change(replica->deployment);
    }
}

void replica_hear_control(struct consumer *consumer, const char *op, json_t *message)
{
    struct replica *replica = consumer->replica;
    const char *error = json_string_value(json_object_get(message, "error"));
    json_int_t peak_bytes = json_integer_value(json_object_get(message, "gpu_peak_bytes"));
    const char *why = json_string_value(json_object_get(message, "why"));
    bool is_serving = replica->state == PLAN_AWAKE || replica->state == PLAN_PARKING;

    if (peak_bytes > 0 && peak_bytes < (json_int_t)GIB(1 << 20))
        replica->gpu_peak_bytes = (uint64_t)peak_bytes;
    if (!strcmp(op, "hello")) {
        seat_identify(replica);
    } else if (!strcmp(op, "failed") && error) {
        alloc_replace(&replica->error, alloc_string(error));
        replica->ran_out_of_gpu_memory =
            json_is_true(json_object_get(message, "out_of_gpu_memory"));
    } else if (!strcmp(op, "awake")) {
        if (replica->state == PLAN_STARTING ||
            (replica->state == PLAN_WAKING && !replica->has_rested))
            on_awake(replica);
    } else if (!strcmp(op, "imported")) {
        branch_learn(&replica->deployment->branch, replica->number,
                     json_object_get(message, "modules"));
    } else if (!strcmp(op, "diverged") && replica->state == PLAN_STARTING) {
        branch_note_divergence(&replica->deployment->branch);
        replica_stop(replica, true);
    } else if (!strcmp(op, "batched")) {
        batches_on_message(&replica->deployment->batches, message);
    } else if (!strcmp(op, "configured")) {
        runtime_config_on_reply(consumer, error);
    } else if (!strcmp(op, "metric")) {
        user_metrics_on_message(&replica->deployment->deployments->user_metrics, message,
                          consumer->number, replica->deployment->app->name,
                          replica->deployment->label);
    } else if (!strcmp(op, "blocked")) {
        metering_on_blocked(&replica->deployment->metering, message);
    } else if (!strcmp(op, "quiesced")) {
        if (consumer_note_rested(consumer))
            seat_note_rested(replica);
    } else if (!strcmp(op, "finish_startup")) {
        replica->holds_stop = true;
    } else if (!strcmp(op, "finishing")) {
        drain_set_work(replica, json_string_value(json_object_get(message, "work")));
    } else if (is_serving && !strcmp(op, "replace_me") && why) {
        replace(replica, why, false);
    } else if (is_serving && !strcmp(op, "fatal_cuda_error")) {
        replica_retire(replica, "has a CUDA context that can no longer be used");
    } else if (is_serving && !strcmp(op, "out_of_gpu_memory")) {
        on_out_of_gpu_memory(replica);
    } else {
        health_hear(consumer, op, error);
    }
}

void replica_hear_frame(struct consumer *consumer, const struct wire_frame *frame)
{
    struct replica *replica = consumer->replica;
    struct deployment *deployment = replica->deployment;
    struct request *request = table_find(&deployment->deployments->requests, frame->header.id);

    deployment_mark_dirty(deployment);
    consumer->probed_ns = 0;
    if (frame->header.type == WIRE_ENDED) {
        health_on_call_ended(replica, frame->header.id);
        return;
    }
    if (request && request->job.state == JOB_OFFERED)
        dispatch_collect(deployment);
    if (!request && frame->header.type == WIRE_FAILED) /* After its reply, with work left. */
        health_on_call_failed(consumer, frame->header.id);
    if (!request || request->consumer != consumer)
        return;

    bool is_last = frame->header.flags & WIRE_LAST;
    replica->used_ns = consumer->used_ns = MS(uv_now(replica->timer.loop));
    replica->answered += is_last;
    consumer->answered += is_last;
    if (request_on_frame(request, frame)) {
        alloc_replace(&replica->error, alloc_string("it sent the core a malformed message"));
        process_kill(replica->process);
    }
}

static void on_control(void *owner, const char *op, json_t *message)
{
    replica_hear_control(replica_first_consumer(owner), op, message);
}

static void on_frame(void *owner, const struct wire_frame *frame)
{
    replica_hear_frame(replica_first_consumer(owner), frame);
}

/* ---- Starting ---- */

static void on_process(struct template_order *order, struct process *process,
                       const struct template_failure *failure)
{
    static const struct process_events events = {on_control, on_frame, on_process_exit};
    struct replica *replica = CONTAINER_OF(order, struct replica, order);

    if (!process) {
        note_failed_start(replica, failure->error, failure->is_gpu_memory);
        replica_stop(replica, true);
        return;
    }
    replica->process = process;
    replica->config_version = replica->deployment->config_version;
    replica->since_ns = uv_hrtime(); /* The next start will not wait for the template to load. */
    process_adopt(process, &events, replica);
    seat_identify(replica);
    consumers_introduce(replica);
}

void replica_admit(struct replica *replica)
{
    replica->awaits_admission = false;
    if (replica->state == PLAN_AWAKE && replica_running(replica))
        consumers_reopen(replica);
    else if (plan_is_present(replica->planned) && !replica->has_rested)
        consumers_open(replica);
    if (replica->state == PLAN_AWAKE)
        consumers_notify(replica);
}

void replica_order(struct replica *replica)
{
    branch_order(&replica->deployment->branch, &replica->order);
}

/* Host memory comes first, so that a replica whose turn it is never waits for one that awaits its
 * own. */
void replica_load(struct replica *replica)
{
    if (seat_take_turn(replica))
        replica_order(replica);
}

void replica_start(struct deployment *deployment, struct plan_replica *planned)
{
    struct replica *replica = alloc_zeroed(1, sizeof *replica);

    uv_timer_init(deployment->deployments->loop, &replica->timer);
    replica->deployment = deployment;
    replica->planned = planned;
    replica->awaits_admission = true;
    replica->number = ++deployment->deployments->replicas_started;
    replica->order =
        (struct template_order){.gpu_mask = planned->gpu_mask, .on_process = on_process};
    list_init(&replica->order.link);
    list_init(&replica->consumers);
    list_init(&replica->requests);
    list_append(&deployment->replicas, &replica->link);
    planned->owner = replica;
    replica_follow_plan(replica);
    seat_admit(replica);

    if (!consumers_add(replica)) {
        note_failed_start(replica, "too many of its replicas are still draining", false);
        replica_stop(replica, true);
    } else if (!admission_delays_load(planned)) {
        replica_load(replica);
    }
}
