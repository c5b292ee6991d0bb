#include "server/replica.h"

#include "base/alloc.h"
#include "base/log.h"
#include "server/request.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

/* How messages name a replica. */
#define WHO "%s replica %" PRIu64
#define WHO_ARGS(replica) (replica)->deployment->label, (replica)->number

const char *replica_state_name(enum replica_state state)
{
    switch (state) {
    case REPLICA_STARTING:
        return "starting";
    case REPLICA_AWAKE:
        return "awake";
    case REPLICA_DRAINING:
        break;
    }
    return "draining";
}

static void count(struct replica *replica, int change)
{
    struct plan_deployment *plan = &replica->deployment->plan;

    if (replica->state == REPLICA_STARTING)
        plan->starting += (uint32_t)change;
    else if (replica->state == REPLICA_AWAKE)
        plan->awake += (uint32_t)change;
    deployment_replan(replica->deployment);
}

static void enter(struct replica *replica, enum replica_state state)
{
    count(replica, -1);
    replica->state = state;
    replica->since_ns = uv_hrtime();
    count(replica, +1);
}

void replica_send(struct replica *replica, enum wire_type type, uint64_t id, struct bytes payload)
{
    channel_send(&replica->process->channel, type, id, payload, BYTES(""), -1);
}

/* ---- Ending ---- */

static void on_timer_closed(uv_handle_t *timer)
{
    free(timer);
}

void replica_free(struct replica *replica)
{
    struct deployment *deployment = replica->deployment;

    assert(list_empty(&replica->requests));
    count(replica, -1);
    ring_close_place(&deployment->dispatch.ring, replica->place);
    deployment->places[replica->place] = NULL;
    process_abandon(replica->process);
    list_remove(&replica->order.link);
    list_remove(&replica->link);
    free(replica->error);
    uv_close((uv_handle_t *)&replica->timer, on_timer_closed);
}

static void on_drain_overdue(uv_timer_t *timer)
{
    struct replica *replica = (struct replica *)timer;

    log_warning(WHO " did not finish in time, and is killed. --drain-timeout sets the time",
                WHO_ARGS(replica));

    /* Ended here, so that what has hung one replica is not repeated on another. */
    dispatch_collect(replica->deployment);
    LIST_EACH (request, &replica->requests, struct request, in_replica)
        request_fail(request, 502, "The replica of %s was being replaced, and did not finish.",
                     replica->deployment->label);
    process_kill(replica->process);
}

void replica_drain(struct replica *replica, uint64_t deadline_ns)
{
    if (!replica->process) {
        replica_free(replica);
        return;
    }
    ring_close_place(&replica->deployment->dispatch.ring, replica->place);
    if (replica->state == REPLICA_STARTING) {
        process_kill(replica->process);
    } else {
        process_tell(replica->process, json_pack("{ss}", "op", "drain"), -1);
        uv_timer_start(&replica->timer, on_drain_overdue, units_ms_until(deadline_ns, uv_hrtime()),
                       0);
    }
    enter(replica, REPLICA_DRAINING);
}

static void note_loss(struct replica *replica)
{
    uint64_t now_ns = uv_hrtime();
    bool is_proven = replica->answered || now_ns - replica->since_ns > BACKOFF_PROVEN_NS;

    backoff_record(&replica->deployment->plan.backoff,
                   is_proven ? BACKOFF_CRASHED_PROVEN : BACKOFF_CRASHED, now_ns);
}

static void retire(struct replica *replica)
{
    note_loss(replica);
    replica_drain(replica, units_after(uv_hrtime(), replica->deployment->spec->drain_timeout_ns));
}

/* Its template died first, which says nothing against code that has started before. */
static bool was_never_forked(const struct replica *replica)
{
    const struct deployment *deployment = replica->deployment;
    return !replica->process->pid && !deployment->template->obstacle &&
           deployment->deployments->has_started;
}

static void on_process_exit(void *owner, const char *how)
{
    struct replica *replica = owner;
    const char *error = replica->error;

    if (replica->state == REPLICA_STARTING && was_never_forked(replica)) {
        note_loss(replica);
    } else if (replica->state == REPLICA_STARTING) {
        char *silent = alloc_format("its process %s", how);
        deployment_note_failed_start(replica->deployment, error ? error : silent);
        free(silent);
    } else if (replica->state == REPLICA_AWAKE) {
        log_error(WHO " (pid %d) %s, and will be replaced%s%s", WHO_ARGS(replica),
                  replica->process->pid, how, error ? ": " : "", error ? error : "");
        note_loss(replica);
    } else if (error) {
        log_error(WHO " failed as it shut down: %s", WHO_ARGS(replica), error);
    }

    dispatch_recall(replica->deployment);
    LIST_EACH (request, &replica->requests, struct request, in_replica)
        request_lose_replica(request, how);
    replica_free(replica);
}

/* ---- Health ---- */

static void fail_check(struct replica *replica, const char *why)
{
    replica->failed_checks++;
    log_warning(WHO " failed its health check (%u of %d before it is replaced): %s",
                WHO_ARGS(replica), replica->failed_checks, REPLICA_FAILED_CHECKS_MAX, why);
    if (replica->failed_checks == REPLICA_FAILED_CHECKS_MAX)
        retire(replica);
}

/* It repeats, so that a check which never returns fails three times. */
static void on_check_overdue(uv_timer_t *timer)
{
    struct replica *replica = (struct replica *)timer;

    replica->check_is_late = true;
    fail_check(replica, "it did not return within health_check_timeout_s");
}

static void hear_of_health(struct replica *replica, const char *op, const char *error)
{
    if (!strcmp(op, "checking")) {
        uint64_t timeout_ms = units_ms_until(replica->deployment->spec->health_timeout_ns, 0);
        replica->check_is_late = false;
        uv_timer_start(&replica->timer, on_check_overdue, timeout_ms, timeout_ms);
    } else if (!strcmp(op, "checked")) {
        uv_timer_stop(&replica->timer);
        if (replica->check_is_late)
            return;
        if (error)
            fail_check(replica, error);
        else
            replica->failed_checks = 0;
    }
}

/* ---- Hearing ---- */

static void on_control(void *owner, const char *op, json_t *message)
{
    struct replica *replica = owner;
    const char *error = json_string_value(json_object_get(message, "error"));

    if (!strcmp(op, "failed") && error) {
        alloc_replace(&replica->error, alloc_string(error));
    } else if (replica->state == REPLICA_STARTING && !strcmp(op, "awake")) {
        log_info(WHO " (pid %d) is awake after %.1f s", WHO_ARGS(replica), replica->process->pid,
                 units_seconds(uv_hrtime() - replica->since_ns));
        enter(replica, REPLICA_AWAKE);
        deployment_note_awake(replica->deployment);
    } else if (replica->state == REPLICA_AWAKE && !strcmp(op, "leaving")) {
        log_info(WHO " got SIGTERM, and is draining", WHO_ARGS(replica));
        retire(replica);
    } else if (replica->state == REPLICA_AWAKE) {
        hear_of_health(replica, op, error);
    }
}

static void on_frame(void *owner, const struct wire_frame *frame)
{
    struct replica *replica = owner;
    struct deployment *deployment = replica->deployment;
    struct request *request = table_find(&deployment->deployments->requests, frame->header.id);

    deployment_unsettle(deployment);
    if (request && request->job.state == JOB_OFFERED)
        dispatch_collect(deployment);
    if (!request || request->replica != replica)
        return;

    replica->used_ns = MS(uv_now(replica->timer.loop));
    replica->answered += (frame->header.flags & WIRE_LAST) != 0;
    if (request_hear(request, frame)) {
        alloc_replace(&replica->error, alloc_string("it sent the core a malformed message"));
        process_kill(replica->process);
    }
}

/* ---- Starting ---- */

static json_t *make_serve_order(const struct replica *replica)
{
    const struct deployment *deployment = replica->deployment;
    const struct spec_deployment *spec = deployment->spec;
    const char *prefix = deployment->app->route_prefix;
    json_t *slots = json_array();

    for (unsigned lane = 0; lane < spec->lane_count; lane++)
        json_array_append_new(slots, json_integer(spec->lanes[lane].slots));
    json_t *identity =
        json_pack("{ss ss sI si si ss}", "app", deployment->app->name, "deployment", spec->name,
                  "number", (json_int_t)replica->number, "rank", replica->place, "world_size",
                  plan_target(&spec->scaling), "route_prefix", prefix ? prefix : "");
    return json_pack("{ss so so sf}", "op", "serve", "replica", identity, "slots", slots,
                     "health_check_period_s", spec->health_period_s);
}

static void on_process(struct template_order *order, struct process *process, const char *error)
{
    static const struct process_events events = {on_control, on_frame, on_process_exit};
    struct replica *replica = CONTAINER_OF(order, struct replica, order);

    if (!process) {
        deployment_note_failed_start(replica->deployment, error);
        replica_free(replica);
        return;
    }
    replica->process = process;
    process_adopt(process, &events, replica);
    process_tell(process, make_serve_order(replica), replica->deployment->dispatch.ring.fd);
}

static unsigned find_free_place(struct deployment *deployment)
{
    unsigned place = 0;

    while (place < deployment->place_count && deployment->places[place])
        place++;
    if (place == deployment->place_count && place < RING_PLACES)
        deployment->places =
            alloc_resize(deployment->places, ++deployment->place_count * sizeof(struct replica *));
    return place;
}

void replica_start(struct deployment *deployment)
{
    unsigned place = find_free_place(deployment);
    if (place == RING_PLACES) {
        deployment_note_failed_start(deployment, "too many of its replicas are still draining");
        return;
    }

    struct replica *replica = alloc_zeroed(1, sizeof *replica);
    uv_timer_init(deployment->deployments->loop, &replica->timer);
    replica->deployment = deployment;
    replica->number = ++deployment->deployments->replicas_started;
    replica->place = place;
    replica->since_ns = uv_hrtime();
    replica->order.on_process = on_process;
    list_init(&replica->requests);
    list_append(&deployment->replicas, &replica->link);
    deployment->places[place] = replica;
    ring_open_place(&deployment->dispatch.ring, place);
    count(replica, +1);
    template_order(deployment->template, &replica->order);
}
