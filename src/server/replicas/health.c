#include "server/replicas/health.h"

#include "base/log.h"

static void fail_check(struct member *member, const char *why)
{
    member->failed_checks++;
    log_warning(REPLICA_NAME " failed its health check (%u of %d before it is replaced): %s",
                member->replica->deployment->label, member->number, member->failed_checks,
                HEALTH_FAILURES_MAX, why);
    if (member->failed_checks == HEALTH_FAILURES_MAX)
        replica_retire(member->replica, "is unhealthy");
}

/* It repeats, so that a check which never returns fails three times. */
static void on_check_overdue(uv_timer_t *timer)
{
    struct member *member = (struct member *)timer;

    member->check_is_late = true;
    fail_check(member, "it did not return within health_check_timeout_s");
}

void health_hear(struct member *member, const char *op, const char *error)
{
    if (!strcmp(op, "checking")) {
        uint64_t timeout_ms =
            units_ms_until(member->replica->deployment->spec->health_timeout_ns, 0);
        member->check_is_late = false;
        uv_timer_start(&member->timer, on_check_overdue, timeout_ms, timeout_ms);
    } else if (!strcmp(op, "checked")) {
        uv_timer_stop(&member->timer);
        if (member->check_is_late)
            return;
        if (error)
            fail_check(member, error);
        else
            member->failed_checks = 0;
    }
}
