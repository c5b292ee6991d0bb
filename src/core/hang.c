#include "core/hang.h"

#include "base/alloc.h"
#include "base/log.h"
#include "core/health.h"
#include "core/request.h"
#include "core/runtime_config.h"
#include "core/websocket.h"

/* What any call gets to act on its cancellation, unless the limit itself is less. */
#define GRACE_NS SECONDS(10)
#define GRACE_MIN_NS SECONDS(2)

/* No request has this id. A consumer answers its cancellation as soon as its event loop turns. */
#define PROBE_ID UINT64_MAX
#define PROBE_AFTER_NS SECONDS(1)

struct cancelled_call {
    struct consumer *consumer;
    uint64_t id;
    uint64_t cancel_ns; /* For one that may run on after its client has left; else NEVER. */
    uint64_t due_ns;
};

uint64_t health_limit_ns(const struct replica *replica)
{
    return units_max(GRACE_MIN_NS, replica->deployment->spec->hang_timeout_ns);
}

uint64_t health_grace_ns(const struct replica *replica)
{
    return units_min(GRACE_NS, health_limit_ns(replica));
}

/* ---- Calls that no one waits for ---- */

/* Linear in the number of its cancelled calls, which its slots limit. */
static struct cancelled_call *find(const struct replica *replica, uint64_t id)
{
    for (size_t i = 0; i < replica->cancelled_count; i++)
        if (replica->cancelled[i].id == id)
            return &replica->cancelled[i];
    return NULL;
}

static void await_end(struct consumer *consumer, uint64_t id, uint64_t started_ns,
                      uint64_t cancel_ns)
{
    struct replica *replica = consumer->replica;
    uint64_t limit_ns = units_after(started_ns, replica->deployment->spec->hang_timeout_ns);

    if (replica->cancelled_count == SPEC_SLOTS_MAX || find(replica, id))
        return;
    size_t count = ++replica->cancelled_count;
    replica->cancelled = alloc_resize(replica->cancelled, count * sizeof *replica->cancelled);
    replica->cancelled[count - 1] = (struct cancelled_call){
        consumer, id, cancel_ns, units_max(limit_ns, uv_hrtime() + health_grace_ns(replica))};
}

void health_abandon_call(const struct request *request, bool has_client_left)
{
    const struct spec_deployment *spec = request->deployment->spec;
    bool is_socket = request->status == WEBSOCKET_STATUS;
    bool is_disconnect = has_client_left || is_socket;
    uint64_t started_ns = request->status && is_disconnect ? uv_hrtime() : request->started_ns;
    uint64_t cancel_ns = units_after(started_ns, spec->hang_timeout_ns);

    if (!is_socket && !(request->status && spec->timeout_excludes_replies))
        cancel_ns = units_min(cancel_ns, units_after(request->job.arrived_ns, spec->timeout_ns));
    consumer_send(request->consumer, WIRE_CANCEL, request->id,
                  is_disconnect ? BYTES("d") : BYTES(""));
    await_end(request->consumer, request->id, started_ns, is_disconnect ? cancel_ns : NEVER);
}

void health_on_call_failed(struct consumer *consumer, uint64_t id)
{
    await_end(consumer, id, uv_hrtime(), NEVER);
}

void health_on_call_ended(struct replica *replica, uint64_t id)
{
    struct cancelled_call *call = find(replica, id);

    if (call)
        *call = replica->cancelled[--replica->cancelled_count];
}

static void cancel_overdue(struct replica *replica, uint64_t now_ns)
{
    for (size_t i = 0; i < replica->cancelled_count; i++) {
        struct cancelled_call *call = &replica->cancelled[i];
        if (now_ns >= call->cancel_ns && call->consumer->channel) {
            consumer_send(call->consumer, WIRE_CANCEL, call->id, BYTES(""));
            call->cancel_ns = NEVER;
            call->due_ns = units_max(call->due_ns, now_ns + health_grace_ns(replica));
        }
    }
}

/* ---- Event loops ---- */

/* A call that blocks once its reply has begun, or ended, is never cancelled. */
static void probe(struct consumer *consumer, uint64_t now_ns)
{
    const struct replica *replica = consumer->replica;

    if (!replica_is_serving(replica) && !replica->leaving.began_ns) {
        consumer->probed_ns = 0;
    } else if (!consumer->probed_ns &&
               (consumer_running(consumer) || replica->state != PLAN_AWAKE) &&
               now_ns >= consumer->used_ns + PROBE_AFTER_NS) {
        consumer->probed_ns = now_ns;
        consumer_send(consumer, WIRE_CANCEL, PROBE_ID, BYTES(""));
    }
}

uint64_t health_blocked_ns(const struct replica *replica, uint64_t now_ns)
{
    uint64_t blocked_ns = 0;

    CONSUMERS_EACH (consumer, replica)
        if (consumer->probed_ns)
            blocked_ns = units_max(blocked_ns, units_less(now_ns, consumer->probed_ns));
    return blocked_ns;
}

static bool ignores_work(const struct consumer *consumer, uint64_t now_ns)
{
    uint64_t limit_ns = consumer->replica->deployment->spec->hang_timeout_ns;
    uint32_t status = consumer->status->state;

    return (status == RING_NOTIFIED || status == RING_LATE) && !consumer_running(consumer) &&
           now_ns >= units_after(consumer->notified_ns, limit_ns);
}

/* Background tasks that never end have all its slots, and a request has waited for the limit. */
static bool is_clogged(const struct consumer *consumer, uint64_t now_ns)
{
    const struct deployment *deployment = consumer->replica->deployment;
    uint64_t before_ns = units_less(now_ns, health_limit_ns(consumer->replica));

    if (consumer->request_count || consumer->replica->cancelled_count ||
        consumer->used_ns > before_ns)
        return false;
    for (unsigned lane = 0; lane < deployment->spec->lane_count; lane++) {
        const struct job *next = queue_first_offered(&deployment->dispatch.queue, lane);
        if (next && next->arrived_ns <= before_ns &&
            consumer_running(consumer) >= deployment->spec->lanes[lane].slots)
            return true;
    }
    return false;
}

static bool has_hung(const struct replica *replica, uint64_t now_ns)
{
    uint64_t limit_ns = health_limit_ns(replica);

    if ((replica->configuring_count && now_ns >= units_after(replica->configuring_ns, limit_ns)) ||
        health_blocked_ns(replica, now_ns) >= limit_ns)
        return true;
    for (size_t i = 0; i < replica->cancelled_count; i++)
        if (now_ns >= replica->cancelled[i].due_ns)
            return true;
    CONSUMERS_EACH (consumer, replica)
        if (replica->state == PLAN_AWAKE &&
            (ignores_work(consumer, now_ns) || is_clogged(consumer, now_ns)))
            return true;
    return false;
}

/* ---- Changes of state ---- */

static void retire_as_hung(struct replica *replica, const char *why)
{
    runtime_config_on_replica_lost(replica, why);
    replica->leaving.has_hung = true;
    replica_retire(replica, why);
}

static void check_transition(struct replica *replica, uint64_t now_ns)
{
    uint64_t limit_ns = units_max(HANG_START_MIN_NS, health_limit_ns(replica));

    if (now_ns < units_after(replica->since_ns, limit_ns))
        return;
    if (replica->state == PLAN_STARTING) {
        alloc_replace(&replica->error,
                      alloc_format("it had not started after %g s, and was killed. "
                                   "--hang-timeout sets this limit",
                                   units_seconds(limit_ns)));
        replica->leaving.has_hung = true;
        process_kill(replica->process);
    } else if (replica->state == PLAN_PARKING) {
        retire_as_hung(replica, "has hung while being parked");
    } else if (replica->state == PLAN_WAKING) {
        retire_as_hung(replica, "has hung while being woken");
    }
}

/* Others wait for its room. A WebSocket may be silent for as long as it answers pings. */
static void cut_stalled_streams(struct replica *replica, uint64_t now_ns)
{
    uint64_t progress_ns = units_max(replica->used_ns, replica->since_ns);

    if (replica->state != PLAN_PARKING || now_ns < units_after(progress_ns, health_limit_ns(replica)))
        return;
    LIST_EACH (request, &replica->requests, struct request, in_replica) {
        if (!request->status || request->websocket)
            continue;
        log_warning(REPLICA_NAME " is making way, and cuts a stream that has sent nothing within "
                                 "the hang timeout",
                    REPLICA_NAME_ARGS(replica));
        request_fail(request, 503, "The replica is leaving.");
    }
}

void health_check(struct replica *replica, uint64_t now_ns)
{
    uint64_t limit_ns = replica->deployment->spec->hang_timeout_ns;

    if (!replica->process || replica->process->is_killed)
        return;
    LIST_EACH (request, &replica->requests, struct request, in_replica) {
        if (now_ns < units_after(request->started_ns, limit_ns))
            break;
        if (!request->status)
            request_fail(request, 504, "%s gave no reply in %g s. --hang-timeout sets this limit.",
                         replica->deployment->label, units_seconds(limit_ns));
    }
    cancel_overdue(replica, now_ns);
    cut_stalled_streams(replica, now_ns);
    drain_announce_stop(replica);
    CONSUMERS_EACH (consumer, replica) {
        probe(consumer, now_ns);
        health_watch(consumer, now_ns);
    }
    if (!replica_is_serving(replica))
        check_transition(replica, now_ns);
    else if (has_hung(replica, now_ns))
        retire_as_hung(replica, "has hung");
}
