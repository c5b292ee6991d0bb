#include "core/dispatch.h"

#include "core/affinity.h"
#include "core/replica.h"
#include "ingress/calls.h"
#include "policy/queue/notify.h"

/* A replica does not report its claims, so a request that ends with no reply is known to have
 * started only when the core has looked. It looks this often while anything is on offer. */
#define LOOK_AGAIN_NS MS(10)

/* It is short, since slow readers must not hold up the deployment's other clients. */
#define REPLY_WAIT_NS SECONDS(2)

int dispatch_init(struct deployment *deployment)
{
    struct dispatch *dispatch = &deployment->dispatch;

    int error = ring_init(&dispatch->ring, deployment->spec->lane_count);
    if (error)
        return error;
    queue_init(&dispatch->queue, deployment->spec->waiting_max, deployment->spec->timeout_ns);
    uv_timer_init(deployment->deployments->loop, &dispatch->timer);
    dispatch->timer.data = deployment;
    dispatch->timer_due_ns = NEVER;
    dispatch->account = account_new();
    dispatch->probe_account = account_new();
    return 0;
}

void dispatch_fini(struct deployment *deployment)
{
    ring_fini(&deployment->dispatch.ring);
    account_abandon(deployment->dispatch.account);
    account_abandon(deployment->dispatch.probe_account);
}

/* ---- Offers ---- */

static void refill(struct dispatch *dispatch, unsigned lane)
{
    if (dispatch->is_paused || dispatch->wait.bytes) {
        ring_set_has_more(&dispatch->ring, lane, false);
        return;
    }
    for (struct job *job;
         ring_has_room(&dispatch->ring, lane) && (job = queue_offer(&dispatch->queue, lane));) {
        struct request *request = request_of(job);
        struct request_payload payload = request_encode(request);
        request->affinity = request->deployment->spec->affinity_keys ? affinity_key_of(request) : 0;
        struct ring_offer offer = {.item = request,
                                   .id = request->id,
                                   .order = job->order,
                                   .alone = job->repeated,
                                   .is_steered = request->affinity != 0,
                                   .fetch = payload.fd >= 0,
                                   .head = payload.head,
                                   .body = payload.body};
        request->ticket = ring_offer(&dispatch->ring, lane, &offer);
    }
    ring_set_has_more(&dispatch->ring, lane, queue_has_unoffered(&dispatch->queue, lane));
}

/* The ring has let go of the request. A place with no replica means that a replica has written
 * over the ring; the request then waits again, and whoever answers its old offer is ignored. */
static void settle_offer(struct request *request, unsigned ring_index)
{
    struct deployment *deployment = request->deployment;
    struct consumer *consumer = ring_index < deployment->ring_index_count ? deployment->consumers[ring_index] : NULL;

    if (consumer && consumer->channel) {
        queue_start(&deployment->dispatch.queue, &request->job);
        request->consumer = consumer;
        consumer->request_count++;
        request->started_ns = uv_hrtime();
        if (request->affinity)
            affinity_record(&consumer->held, request->affinity, deployment->spec->affinity_keys,
                          request->started_ns);
        list_append(&consumer->replica->requests, &request->in_replica);
        if (++consumer->replica->planned->footprint.started ==
            deployment->planned->resources.max_requests)
            deployments_replan(deployment->deployments);
    } else {
        queue_recall(&deployment->dispatch.queue, &request->job);
    }
}

static void withdraw(struct request *request)
{
    struct ring *ring = &request->deployment->dispatch.ring;
    settle_offer(request, ring_withdraw(ring, request->job.lane, request->ticket));
}

void dispatch_collect(struct deployment *deployment)
{
    struct ring *ring = &deployment->dispatch.ring;
    struct request *request;

    for (unsigned lane = 0, ring_index; lane < ring->lane_count; lane++)
        while ((request = ring_collect(ring, lane, &ring_index)))
            settle_offer(request, ring_index);
}

void dispatch_recall(struct deployment *deployment)
{
    struct dispatch *dispatch = &deployment->dispatch;

    for (unsigned lane = 0; lane < dispatch->ring.lane_count; lane++)
        for (struct job *job; (job = queue_last_offered(&dispatch->queue, lane));)
            withdraw(request_of(job));
    deployment_mark_dirty(deployment);
}

static uint32_t count_consumers(const struct deployment *deployment, uint32_t processes)
{
    return grouping_count_replicas(&deployment->spec->grouping, processes);
}

/* Where slots are unlimited they say nothing of what is about to start, since a handler may block.
 * There is then room for as long as the replicas keep up. */
static uint64_t count_slots(struct deployment *deployment, unsigned lane, uint64_t now_ns)
{
    const struct queue *queue = &deployment->dispatch.queue;
    uint32_t each = deployment->spec->lanes[lane].slots;

    if (each == SPEC_SLOTS_MAX && queue->waiting_max != QUEUE_UNLIMITED) {
        dispatch_collect(deployment);
        const struct job *first = queue_first_offered(queue, lane);
        if (first && now_ns - first->arrived_ns > NOTIFY_IDLE_TIMEOUT_NS)
            return queue->running;
    }
    return (uint64_t)count_consumers(
               deployment, (uint32_t)units_max(deployment_awake_processes(deployment), 1)) *
           each;
}

static void spare_if_call(struct request *request)
{
    if (request->deployment->spec->timeout_excludes_calls &&
        bytes_equal(request->connection->parser.request.method, BYTES(CALLS_METHOD)))
        queue_cancel_timeout(&request->job);
}

int dispatch_add(struct request *request)
{
    struct deployment *deployment = request->deployment;
    unsigned lane = request->job.lane;
    uint64_t now_ns = uv_hrtime();

    int error = queue_push(&deployment->dispatch.queue, &request->job,
                           count_slots(deployment, lane, now_ns), now_ns);
    if (error)
        return error;
    spare_if_call(request);
    refill(&deployment->dispatch, lane); /* A replica that is up can have it at once. */
    deployment_mark_dirty(deployment);
    return 0;
}

void dispatch_remove(struct request *request)
{
    if (request->job.state == JOB_OFFERED)
        withdraw(request);
    queue_remove(&request->deployment->dispatch.queue, &request->job);
    list_remove(&request->in_replica);
    if (request->consumer)
        request->consumer->request_count--;
    deployment_mark_dirty(request->deployment);
}

void dispatch_pause(struct deployment *deployment, bool is_paused)
{
    if (deployment->dispatch.is_paused != is_paused) {
        deployment->dispatch.is_paused = is_paused;
        dispatch_recall(deployment);
    }
}

static bool has_room(const struct dispatch *dispatch, uint64_t size)
{
    return store_takes_file(dispatch->wait.store, dispatch->account, (struct usage){0}, size) ||
           store_keeps_reply(dispatch->wait.store, dispatch->account, size, true);
}

void dispatch_pace_replies(struct request *request, uint64_t size)
{
    struct dispatch *dispatch = &request->deployment->dispatch;
    uint64_t wanted_bytes = 2 * size; /* The room may shrink before the next reply comes. */

    dispatch->wait.store = request->connection->group->bodies.store;
    if (has_room(dispatch, wanted_bytes)) {
        dispatch->wait.was_in_vain = false;
    } else if (dispatch->queue.waiting && !dispatch->wait.was_in_vain && !dispatch->wait.bytes) {
        dispatch->wait.bytes = wanted_bytes;
        dispatch->wait.until_ns = uv_hrtime() + REPLY_WAIT_NS;
        dispatch_recall(request->deployment);
    }
}

/* Returns when to look again. */
static uint64_t check_wait(struct dispatch *dispatch)
{
    if (!dispatch->wait.bytes)
        return NEVER;

    uint64_t now_ns = uv_hrtime();
    bool lacks_room = !has_room(dispatch, dispatch->wait.bytes);
    if (lacks_room && now_ns < dispatch->wait.until_ns)
        return now_ns + LOOK_AGAIN_NS;
    dispatch->wait.was_in_vain = lacks_room;
    dispatch->wait.bytes = 0;
    return NEVER;
}

void dispatch_hand_over(struct deployment *from, struct deployment *to)
{
    dispatch_recall(from);
    LIST_EACH (job, &from->dispatch.queue.by_age, struct job, by_age) {
        if (job->state != JOB_WAITING)
            continue;
        struct request *request = request_of(job);
        queue_remove(&from->dispatch.queue, job);
        calls_note_ended(from, request->call);
        request->call = NULL;
        request->deployment = to;
        queue_push(&to->dispatch.queue, job, QUEUE_UNLIMITED, job->arrived_ns);
        spare_if_call(request);
    }
    deployment_mark_dirty(to);
}

/* ---- Waking ---- */

/* The consumer at this place, if it is awake and its sign is in that state. */
static struct consumer *consumer_at(const struct deployment *deployment, unsigned ring_index,
                                    uint32_t state)
{
    struct consumer *consumer = deployment->consumers[ring_index];
    bool is_awake = consumer && replica_is_awake(consumer->replica);
    return is_awake && consumer->status->state == state ? consumer : NULL;
}

static struct consumer *best_sleeper(struct deployment *deployment, struct notify_offers offers,
                                     uint64_t excluded)
{
    struct consumer *best = NULL;
    struct sleeper best_seen = {0};

    for (unsigned ring_index = 0; ring_index < deployment->ring_index_count; ring_index++) {
        struct consumer *consumer = consumer_at(deployment, ring_index, RING_ASLEEP);
        if (!consumer || excluded & ring_consumer_bit(ring_index))
            continue;
        struct sleeper seen = {consumer->status->lanes, consumer->status->running, consumer->used_ns};
        if (notify_can_help(&seen, offers) && (!best || notify_prefers(&seen, &best_seen))) {
            best = consumer;
            best_seen = seen;
        }
    }
    return best;
}

/* Counts the replicas that are getting up, and gives up on those that have taken too long. */
static unsigned count_rising(struct deployment *deployment, uint64_t now_ns)
{
    unsigned rising = 0;

    for (unsigned ring_index = 0; ring_index < deployment->ring_index_count; ring_index++) {
        struct consumer *consumer = consumer_at(deployment, ring_index, RING_NOTIFIED);
        if (!consumer)
            continue;
        struct consumer_status *status = consumer->status;
        if (now_ns - consumer->notified_ns <
            (status->running ? NOTIFY_TIMEOUT_NS : NOTIFY_IDLE_TIMEOUT_NS))
            rising++;
        else
            ring_change_state(status, RING_NOTIFIED, RING_LATE);
    }
    return rising;
}

/* Returns when to look again. The offers are counted before the signs are read, so that a claim
 * in between makes us wake one too many and never one too few. */
static uint64_t wake_replicas(struct deployment *deployment)
{
    struct dispatch *dispatch = &deployment->dispatch;
    struct notify_offers offers = {0};
    unsigned open = 0;

    for (unsigned lane = 0; lane < dispatch->ring.lane_count; lane++) {
        const struct job *first = queue_first_offered(&dispatch->queue, lane);
        if (first) {
            open += ring_offered(&dispatch->ring, lane);
            offers.lanes |= 1U << lane;
            offers.alone |= (uint32_t)first->repeated << lane;
        }
    }
    if (!open)
        return NEVER;

    uint64_t now_ns = uv_hrtime();
    uint64_t excluded = deployment->spec->affinity_keys ? affinity_update_offers(deployment) : 0;
    unsigned rising = count_rising(deployment, now_ns);
    uint32_t awake = deployment_awake_replicas(deployment);
    for (unsigned tries = awake; rising < open && tries; tries--) {
        struct consumer *consumer = best_sleeper(deployment, offers, excluded);
        if (!consumer)
            break;
        if (ring_change_state(consumer->status, RING_ASLEEP, RING_NOTIFIED)) {
            consumer->notified_ns = now_ns;
            consumer_send(consumer, WIRE_NOTIFY, 0, BYTES(""));
        }
        rising++; /* If the sign had changed, it is up already. */
    }
    return awake ? now_ns + (rising && awake > 1 ? NOTIFY_TIMEOUT_NS : LOOK_AGAIN_NS) : NEVER;
}

static void on_timer(uv_timer_t *timer)
{
    struct deployment *deployment = timer->data;
    struct queue *queue = &deployment->dispatch.queue;

    deployment->dispatch.timer_due_ns = NEVER;
    for (uint64_t now_ns = uv_hrtime(); queue_deadline_ns(queue) <= now_ns;)
        request_time_out(request_of(queue_first_due(queue)));
    deployment_mark_dirty(deployment);
}

void dispatch_flush(struct deployment *deployment)
{
    struct dispatch *dispatch = &deployment->dispatch;
    uint64_t due_ns = check_wait(dispatch);

    dispatch_collect(deployment);
    for (unsigned lane = 0; lane < dispatch->ring.lane_count; lane++)
        refill(dispatch, lane);

    due_ns = units_min(due_ns, wake_replicas(deployment));
    due_ns = units_min(due_ns, queue_deadline_ns(&dispatch->queue));
    if (due_ns < dispatch->timer_due_ns) {
        dispatch->timer_due_ns = due_ns;
        uv_timer_start(&dispatch->timer, on_timer, units_ms_until(due_ns, uv_hrtime()), 0);
    }
}
