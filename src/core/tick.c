#include "core/tick.h"

#include "core/deadlocks.h"
#include "core/health.h"
#include "core/replica_memory.h"
#include "core/request.h"
#include "core/websocket.h"

#include <malloc.h>

enum { IDLE_TICK_MS = 1000, FIRST_TICK_MS = 20 };

/* How long after traffic to call malloc_trim(). By then idle sockets' buffers have been freed. */
#define TRIM_AFTER_NS SECONDS(2)

/* Returns whether an idle server should plan again: a deployment is waiting or memory is full, and
 * by now a replica may have been idle long enough to evict, or another program may have exited. */
static bool may_need_idle_plan(const struct plan *plan)
{
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        if (deployment->wait.why)
            return true;
    return !plan_free_host_bytes(plan);
}

static void on_timer(uv_timer_t *timer)
{
    struct deployments *deployments = CONTAINER_OF(timer, struct deployments, tick.timer);
    struct tick *tick = &deployments->tick;
    uint64_t now_ns = uv_hrtime(), next_ms = IDLE_TICK_MS;
    bool is_busy = tick->had_request, has_traffic = is_busy;
    bool is_growing = false, wants_scan = is_busy;
    bool has_changed = memory_scanner_poll_core(&deployments->scanner);

    LIST_EACH (deployment, &deployments->all, struct deployment, link) {
        metering_tick(deployment, now_ns);
        LIST_EACH (replica, &deployment->replicas, struct replica, link) {
            is_busy |= replica_running(replica) || replica_plan_state(replica) == PLAN_STARTING ||
                       replica->planned->footprint.is_paused;
            has_changed |= replica_memory_poll(replica);
            is_growing |=
                footprint_rose_within(&replica->planned->footprint, FOOTPRINT_GROWING_NS, now_ns);
            LIST_EACH (request, &replica->requests, struct request, in_replica) {
                wants_scan |= !request->stream->status;
                if (request_is_websocket(request))
                    websocket_tick(request, now_ns);
                else
                    has_traffic = true;
            }
            health_check(replica, now_ns);
        }
    }
    if (now_ns >= tick->slow_checks_due_ns) {
        tick->slow_checks_due_ns = now_ns + MS(500);
        deadlocks_break(deployments, now_ns);
        processes_kill_overdue(&deployments->processes, now_ns);
    }
    if (wants_scan) /* Only a scan shows the memory of child processes. */
        memory_scan_soon(&deployments->scanner);
    oom_choose_victim(deployments, now_ns);
    bool is_plan_due = is_busy ? now_ns >= tick->plan_due_ns
                               : tick->is_fast || may_need_idle_plan(&deployments->plan);
    if (has_changed || is_plan_due) {
        tick->plan_due_ns = now_ns + MS(IDLE_TICK_MS / 2);
        deployments_replan(deployments);
    }

    /* After a burst of large bodies, malloc keeps most of its peak, which counts against the
     * budget. It is trimmed only in a lull, so that steady traffic never pays for that. */
    if (has_traffic) {
        tick->trim_due_ns = now_ns + TRIM_AFTER_NS;
    } else if (tick->trim_due_ns && now_ns >= tick->trim_due_ns) {
        malloc_trim(0);
        tick->trim_due_ns = 0;
    }
    tick->had_request = false;
    tick->is_fast = is_busy;
    if (is_busy || is_growing) /* Poll faster even with no request: a thread can leak. */
        next_ms = pressure_poll_interval_ns(&deployments->plan, now_ns) / MS(1);
    uv_timer_start(timer, on_timer, next_ms, 0);
}

void tick_on_traffic(struct tick *tick)
{
    tick->had_request = true;
    if (!tick->is_fast)
        uv_timer_start(&tick->timer, on_timer, FIRST_TICK_MS, 0);
    tick->is_fast = true;
}

void tick_init(struct tick *tick, uv_loop_t *loop)
{
    uv_timer_init(loop, &tick->timer);
    uv_timer_start(&tick->timer, on_timer, IDLE_TICK_MS, 0);
}
