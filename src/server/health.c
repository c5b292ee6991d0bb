#include "server/health.h"

#include "base/log.h"

static void fail_check(struct replica *replica, const char *why)
{
    replica->failed_checks++;
    log_warning(REPLICA_NAME " failed its health check (%u of %d before it is replaced): %s",
                REPLICA_NAME_ARGS(replica), replica->failed_checks, HEALTH_FAILURES_MAX, why);
    if (replica->failed_checks == HEALTH_FAILURES_MAX)
        replica_retire(replica, "is unhealthy");
}

/* It repeats, so that a check which never returns fails three times. */
static void on_check_overdue(uv_timer_t *timer)
{
    struct replica *replica = (struct replica *)timer;

    replica->check_is_late = true;
    fail_check(replica, "it did not return within health_check_timeout_s");
}

void health_hear(struct replica *replica, const char *op, const char *error)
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
