#include "core/drain.h"

#include "base/alloc.h"
#include "base/log.h"
#include "core/hang.h"
#include "core/request.h"
#include "core/runtime_config.h"

#include <stdlib.h>

enum { LOOK_EVERY_MS = 100, WORK_BYTES_MAX = 1000 };

/* What a replica gets before it is cut and then before it is killed, however late it is told. */
#define DRAIN_MIN_NS MS(500)
#define LAST_WORDS_NS SECONDS(2)

#define LOG_WAIT_AFTER_NS SECONDS(2)

static bool is_stopping(const struct replica *replica)
{
    return replica->deployment->deadline_ns != NEVER;
}

static void tell_app(struct replica *replica)
{
    if (!replica->leaving.knows_of_stop)
        consumers_send_control(replica, json_pack("{ss}", "op", "stopping"));
    replica->leaving.knows_of_stop = true;
}

void drain_announce_stop(struct replica *replica)
{
    if (!is_stopping(replica) || replica->state == PLAN_STARTING)
        return;
    if (replica_is_serving(replica) || replica->leaving.began_ns)
        tell_app(replica);
    LIST_EACH (request, &replica->requests, struct request, in_replica)
        if (request->websocket && !replica->deployment->spec->cuts_streams)
            request_fail(request, 503, "The replica is leaving.");
}

void drain_set_work(struct replica *replica, const char *work)
{
    alloc_replace(&replica->leaving.work, work ? alloc_format("%.*s", WORK_BYTES_MAX, work) : NULL);
}

/* A replica whose event loop is blocked has had no chance to say. */
static char *describe_work(const struct replica *replica)
{
    uint32_t running = replica_running(replica);

    if (running)
        return alloc_format("%u request%s or background task%s", running, units_plural(running),
                            units_plural(running));
    return alloc_string(replica->leaving.work ? replica->leaving.work : "what it was doing");
}

void drain_log_unfinished(const struct replica *replica)
{
    if (!replica->process || !(replica_running(replica) || replica->leaving.began_ns))
        return;
    char *work = describe_work(replica);
    log_warning(REPLICA_NAME " is killed without finishing %s", REPLICA_NAME_ARGS(replica), work);
    free(work);
}

static bool waits_for_room(const struct deployment *deployment)
{
    enum plan_why why = deployment->planned->wait.why;

    return why == WHY_MAKING_WAY || why == WHY_AWAITING_UPDATE || plan_awaits_room(why);
}

static bool is_room_wanted(const struct deployments *deployments)
{
    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        if (waits_for_room(deployment))
            return true;
    return false;
}

/* Completes "it cuts a stream ...", or is NULL if its streams may go on. */
static const char *judge_streams(const struct replica *replica, uint64_t taken_ns)
{
    const struct deployment *deployment = replica->deployment;

    if (deployment->stream_limit_ns != NEVER)
        return taken_ns >= deployment->stream_limit_ns ? "at the drain timeout" : NULL;
    if (taken_ns >= deployment->spec->drain_timeout_ns && deployment->planned->demand.waiting &&
        !plan_present(deployment->planned) && waits_for_room(deployment))
        return "at the drain timeout, since its replacement has no other room";
    return taken_ns >= health_limit_ns(replica) ? "at the hang timeout" : NULL;
}

static void cut_streams_if_due(struct replica *replica, uint64_t taken_ns)
{
    const char *when = judge_streams(replica, taken_ns);

    LIST_EACH (request, &replica->requests, struct request, in_replica) {
        if (!when || !request->status)
            continue;
        log_warning(REPLICA_NAME " is leaving, and cuts a stream %s", REPLICA_NAME_ARGS(replica),
                    when);
        request_fail(request, 503, "The replica is leaving.");
    }
}

static bool must_cut(const struct replica *replica, uint64_t now_ns)
{
    const struct leaving *leaving = &replica->leaving;
    const struct deployment *deployment = replica->deployment;
    uint64_t drain_ns = units_max(deployment->spec->drain_timeout_ns, LAST_WORDS_NS);
    uint64_t taken_ns = now_ns - leaving->began_ns;
    bool has_requests = !list_empty(&replica->requests);

    /* Until its deployment closes, it may have calls from one that has longer. */
    if (now_ns >= deployment->deadline_ns && taken_ns >= DRAIN_MIN_NS &&
        (deployment->planned->is_closed || !has_requests))
        return true;
    if (replica->has_rested && (leaving->is_unfit || taken_ns >= drain_ns))
        return true;
    if (leaving->has_hung && !has_requests &&
        (replica_running(replica) <= replica->cancelled_count ||
         health_blocked_ns(replica, now_ns) >= LAST_WORDS_NS))
        return true;
    if (leaving->is_unfit && (health_blocked_ns(replica, now_ns) >= drain_ns ||
                              (taken_ns >= drain_ns && is_room_wanted(deployment->deployments))))
        return true;
    return now_ns - leaving->served_ns >= health_limit_ns(replica);
}

static void cut(struct replica *replica, uint64_t now_ns)
{
    bool is_urgent = is_stopping(replica) || replica->leaving.is_unfit || replica->has_rested;

    replica->leaving.kill_ns = now_ns + (is_urgent ? LAST_WORDS_NS : health_grace_ns(replica));
    if (replica->leaving.is_unfit && replica->has_rested) /* The plan has given its memory away. */
        replica->leaving.kill_ns = now_ns + DRAIN_MIN_NS;
    if (health_blocked_ns(replica, now_ns) >= LAST_WORDS_NS)
        replica->leaving.kill_ns = now_ns;
    tell_app(replica);
    consumers_send_control(replica, json_pack("{ss}", "op", "cut"));

    /* Ended here, so that what has hung one replica is not repeated on another. */
    LIST_EACH (request, &replica->requests, struct request, in_replica)
        request_fail(request, 502, "The replica of %s was being replaced, and did not finish.",
                     replica->deployment->label);
}

static void kill_overdue(struct replica *replica)
{
    bool had_drain_timeout = is_stopping(replica) || replica->has_rested ||
                             (replica->leaving.is_unfit && !replica->leaving.has_hung);
    char *work = describe_work(replica);

    log_warning(REPLICA_NAME " did not finish in time, and is killed during %s. %s sets the time",
                REPLICA_NAME_ARGS(replica), work,
                had_drain_timeout ? "--drain-timeout" : "--hang-timeout");
    free(work);
    runtime_config_on_replica_lost(replica, "did not finish in time");
    uv_timer_stop(&replica->timer);
    process_kill(replica->process);
}

static void log_long_wait(struct replica *replica, uint64_t now_ns)
{
    if (replica->leaving.has_logged_wait || now_ns - replica->leaving.served_ns < LOG_WAIT_AFTER_NS)
        return;
    char *work = describe_work(replica);
    log_info(REPLICA_NAME " is leaving, and waits for %s", REPLICA_NAME_ARGS(replica), work);
    free(work);
    replica->leaving.has_logged_wait = true;
}

static void on_look(uv_timer_t *timer)
{
    struct replica *replica = (struct replica *)timer;
    struct leaving *leaving = &replica->leaving;
    uint64_t now_ns = uv_hrtime(), taken_ns = now_ns - leaving->began_ns;

    dispatch_collect(replica->deployment);
    if (!list_empty(&replica->requests))
        leaving->served_ns = now_ns;
    if (list_empty(&replica->requests) || taken_ns >= replica->deployment->spec->drain_timeout_ns)
        tell_app(replica);
    cut_streams_if_due(replica, taken_ns);
    log_long_wait(replica, now_ns);
    if (!leaving->kill_ns && must_cut(replica, now_ns))
        cut(replica, now_ns);
    if (leaving->kill_ns && now_ns >= leaving->kill_ns)
        kill_overdue(replica);
}

void drain_begin(struct replica *replica, bool is_unfit)
{
    struct leaving *leaving = &replica->leaving;

    leaving->is_unfit |= is_unfit;
    uv_timer_start(&replica->timer, on_look, LOOK_EVERY_MS, LOOK_EVERY_MS);
    if (leaving->began_ns)
        return;
    leaving->began_ns = leaving->served_ns = uv_hrtime();
    drain_set_work(replica, replica->holds_stop ? "its start-up" : NULL);
    consumers_close(replica);
    consumers_send_control(replica, json_pack("{ss sb}", "op", "drain", "is_parked", replica->has_rested));
    dispatch_collect(replica->deployment);
    if (is_stopping(replica) || list_empty(&replica->requests))
        tell_app(replica);
}
