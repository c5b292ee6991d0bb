#include "core/health.h"

#include "base/log.h"
#include "machine/process_tree.h"

static void note_failure(struct consumer *consumer, unsigned *count, const char *why)
{
    ++*count;
    unsigned failures = consumer->failed_checks + consumer->missed_checks;
    log_warning(REPLICA_NAME " failed its health check (%u of %d before it is replaced): %s",
                consumer->replica->deployment->label, consumer->number, failures,
                HEALTH_FAILURES_MAX, why);
    if (failures >= HEALTH_FAILURES_MAX)
        replica_retire(consumer->replica, "is unhealthy");
}

/* It repeats, so that a check which never returns fails three times. */
static void on_check_overdue(uv_timer_t *timer)
{
    struct consumer *consumer = (struct consumer *)timer;

    consumer->check_is_late = true;
    note_failure(consumer, &consumer->failed_checks,
                 "it did not return within health_check_timeout_s");
}

void health_hear(struct consumer *consumer, const char *op, const char *error)
{
    consumer->has_checks |= !strcmp(op, "has_checks");
    if (!replica_is_serving(consumer->replica))
        return;
    if (!strcmp(op, "checking")) {
        uint64_t timeout_ms =
            units_ms_until(consumer->replica->deployment->spec->health_timeout_ns, 0);
        consumer->check_is_late = false;
        consumer->missed_checks = 0;
        uv_timer_start(&consumer->timer, on_check_overdue, timeout_ms, timeout_ms);
    } else if (!strcmp(op, "checked")) {
        uv_timer_stop(&consumer->timer);
        consumer->checked_ns = uv_hrtime();
        if (consumer->check_is_late)
            return;
        if (error)
            note_failure(consumer, &consumer->failed_checks, error);
        else
            consumer->failed_checks = 0;
    }
}

/* It counts one miss at most, so that a core which was itself stopped hears the replica first. */
void health_watch(struct consumer *consumer, uint64_t now_ns)
{
    const struct replica *replica = consumer->replica;
    const struct spec_deployment *spec = replica->deployment->spec;

    if (!replica_is_serving(replica) || replica->configuring_count ||
        uv_is_active((uv_handle_t *)&consumer->timer))
        consumer->checked_ns = now_ns;

    uint64_t alive_ns =
        units_max(units_max(consumer->checked_ns, consumer->used_ns), replica->since_ns);
    uint64_t due_ns = units_after(alive_ns, units_ns(spec->health_period_s));
    uint64_t timeouts = units_less(now_ns, due_ns) / units_max(spec->health_timeout_ns, 1);
    if (!timeouts)
        consumer->missed_checks = 0;
    if (timeouts <= consumer->missed_checks)
        return;
    if (consumer->has_checks)
        note_failure(consumer, &consumer->missed_checks,
                     "it could not begin within health_check_timeout_s, as its event loop is "
                     "blocked or its process is stopped");
    else if (process_is_stopped(replica->process->pid))
        note_failure(consumer, &consumer->missed_checks, "its process is stopped, as by SIGSTOP");
    else
        consumer->checked_ns = now_ns;
}
