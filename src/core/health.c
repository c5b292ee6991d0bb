#include "core/health.h"

#include "base/log.h"
#include "machine/effort.h"

static void note_failure(struct member *member, unsigned *count, const char *why)
{
    ++*count;
    unsigned failures = member->failed_checks + member->missed_checks;
    log_warning(REPLICA_NAME " failed its health check (%u of %d before it is replaced): %s",
                member->replica->deployment->label, member->number, failures, HEALTH_FAILURES_MAX,
                why);
    if (failures >= HEALTH_FAILURES_MAX)
        replica_retire(member->replica, "is unhealthy");
}

/* It repeats, so that a check which never returns fails three times. */
static void on_check_overdue(uv_timer_t *timer)
{
    struct member *member = (struct member *)timer;

    member->check_is_late = true;
    note_failure(member, &member->failed_checks, "it did not return within health_check_timeout_s");
}

void health_hear(struct member *member, const char *op, const char *error)
{
    member->has_checks |= !strcmp(op, "has_checks");
    if (!replica_is_live(member->replica))
        return;
    if (!strcmp(op, "checking")) {
        uint64_t timeout_ms =
            units_ms_until(member->replica->deployment->spec->health_timeout_ns, 0);
        member->check_is_late = false;
        member->missed_checks = 0;
        uv_timer_start(&member->timer, on_check_overdue, timeout_ms, timeout_ms);
    } else if (!strcmp(op, "checked")) {
        uv_timer_stop(&member->timer);
        member->checked_ns = uv_hrtime();
        if (member->check_is_late)
            return;
        if (error)
            note_failure(member, &member->failed_checks, error);
        else
            member->failed_checks = 0;
    }
}

/* It counts one miss at most, so that a core which was itself stopped hears the replica first. */
void health_watch(struct member *member, uint64_t now_ns)
{
    const struct replica *replica = member->replica;
    const struct spec_deployment *spec = replica->deployment->spec;

    if (!replica_is_live(replica) || replica->configuring_count ||
        uv_is_active((uv_handle_t *)&member->timer))
        member->checked_ns = now_ns;

    uint64_t alive_ns =
        units_max(units_max(member->checked_ns, member->used_ns), replica->since_ns);
    uint64_t due_ns = units_after(alive_ns, units_ns(spec->health_period_s));
    uint64_t timeouts = units_less(now_ns, due_ns) / units_max(spec->health_timeout_ns, 1);
    if (!timeouts)
        member->missed_checks = 0;
    if (timeouts <= member->missed_checks)
        return;
    if (member->has_checks)
        note_failure(member, &member->missed_checks,
                     "it could not begin within health_check_timeout_s, as its event loop is "
                     "blocked or its process is stopped");
    else if (effort_is_stopped(replica->process->pid))
        note_failure(member, &member->missed_checks, "its process is stopped, as by SIGSTOP");
    else
        member->checked_ns = now_ns;
}
