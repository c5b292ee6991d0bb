#include "core/departure.h"

#include "core/request.h"
#include "core/runtime_config.h"
#include "core/seat.h"
#include "policy/planner/protection.h"

enum { POLL_MS = 5, SLOW_POLL_MS = 50 };
#define SLOW_AFTER_NS SECONDS(2)

/* Requests may be waiting for its room, unless it is only surplus. */
#define WINDOW_NS MS(25)
#define SURPLUS_WINDOW_NS MS(250)

static void cut_streams_if_due(struct replica *replica, uint64_t now_ns)
{
    if (now_ns < units_after(replica->since_ns, replica->deployment->stream_limit_ns))
        return;
    LIST_EACH (request, &replica->requests, struct request, in_replica)
        if (request->status)
            request_fail(request, 503, "The stream outlasted the drain timeout.");
}

static void on_poll(uv_timer_t *timer)
{
    struct replica *replica = (struct replica *)timer;
    struct plan_replica *planned = replica->planned;
    uint64_t now_ns = uv_hrtime();

    if (now_ns - replica->since_ns > SLOW_AFTER_NS)
        uv_timer_set_repeat(timer, SLOW_POLL_MS);
    dispatch_collect(replica->deployment);
    cut_streams_if_due(replica, now_ns);
    bool is_ready = planned->ignores_background_work
                        ? list_empty(&replica->requests)
                        : activity_is_quiet(
                              replica, planned->is_surplus ? SURPLUS_WINDOW_NS : WINDOW_NS, now_ns);
    if (!is_ready && !protection_is_replaced(planned))
        return;
    uv_timer_stop(timer);
    planned->may_reopen = false;
    if (planned->state == PLAN_PARKING)
        seat_park(replica);
    else
        replica_stop(replica, false);
}

void departure_begin(struct replica *replica)
{
    if (replica->state == PLAN_PARKING) /* Its park has become a stop. */
        return;
    replica_follow_plan(replica);
    replica->state = PLAN_PARKING;
    replica->activity.watched_ns = 0;
    consumers_close(replica);
    uv_timer_start(&replica->timer, on_poll, 0, POLL_MS);
}

static void stop(struct replica *replica, bool ignores_background_work, bool is_recycling)
{
    struct plan_replica *planned = replica->planned;

    if (planned->state != PLAN_AWAKE) {
        replica_stop(replica, false);
        return;
    }
    plan_begin_drain(planned, PLAN_STOPPING, uv_hrtime());
    planned->ignores_background_work = ignores_background_work;
    planned->is_recycling = planned->is_surplus = is_recycling;
    departure_begin(replica);
}

void replica_evict(struct replica *replica)
{
    stop(replica, false, false);
}

void replica_stop_for_update(struct replica *replica)
{
    stop(replica, true, false);
}

void replica_recycle(struct replica *replica)
{
    stop(replica, true, true);
}

void departure_call_off(struct replica *replica)
{
    replica_follow_plan(replica);
    if (!replica->awaits_admission)
        consumers_reopen(replica);
    if (replica->planned->is_recycling)
        consumers_send_control(replica, json_pack("{ss}", "op", "keep_serving"));
    runtime_config_sync(replica);
    consumers_notify(replica);
}
