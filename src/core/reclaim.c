#include "core/reclaim.h"

#include "core/replica_memory.h"

#include <stdlib.h>

static bool needs_template(const void *owner)
{
    const struct deployment *deployment = owner;
    return !list_empty(&deployment->replicas) || plan_has_requests(deployment->planned);
}

/* Adds the memory of processes that import apps to `facts`. Such a process becomes the app's first
 * replica, so that replica needs only the rest of its estimated memory. */
static void count_imports(const struct deployments *deployments, struct pressure_facts *facts)
{
    const struct memory_scanner *scanner = &deployments->scanner;

    LIST_EACH (process, &deployments->processes.all, struct process, link) {
        uint64_t wanted_bytes = 0;
        if (!launcher_is_import(&deployments->launcher, process))
            continue;
        LIST_EACH (deployment, &deployments->all, struct deployment, link) {
            const struct plan_deployment *planned = deployment->planned;
            if ((planned->is_canary || plan_has_requests(planned)) &&
                launcher_inspect(deployment->template).standby == process)
                wanted_bytes = units_max(wanted_bytes, planned->host_bytes);
        }
        uint64_t bytes = memory_scanner_private_bytes(scanner, process);
        facts->transient_bytes += bytes;
        facts->pending_replica_bytes += units_min(bytes, wanted_bytes);
    }
    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        LIST_EACH (replica, &deployment->replicas, struct replica, link)
            if (!replica->is_scanned)
                facts->pending_replica_bytes +=
                    units_min(memory_scanner_private_bytes(scanner, replica->process),
                              deployment->planned->host_bytes);
}

/* Returns whether requests wait for a deployment that has no replica, and no room for one. */
static bool is_anyone_starved(const struct plan *plan)
{
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        if (deployment->starved_since_ns != NEVER &&
            (deployment->wait.why == WHY_AWAITING_EVICTION ||
             deployment->wait.why == WHY_NO_HOST_MEMORY))
            return true;
    return false;
}

/* Ends the streams of a replica over its memory limit, as at a shutdown, if requests wait for
 * memory. Otherwise one stream could keep the budget full, and the app down, until the hang
 * timeout. */
static void cut_streams_in_the_way(struct replica *replica, uint64_t now_ns)
{
    const struct deployment *deployment = replica->deployment;
    bool is_overdue = now_ns >= units_after(replica->since_ns, deployment->spec->drain_timeout_ns);

    if (replica->planned->footprint.is_too_large && is_anyone_starved(deployment->planned->plan))
        drain_cut_streams(replica, is_overdue ? STREAMS_ALL : STREAMS_WEBSOCKET,
                          "cuts a stream, since requests wait for the memory that it holds");
}

/* Asks the policy for a step and carries it out. Returns whether to ask for another. */
static bool take_step(struct deployments *deployments, struct pressure_facts *facts,
                      uint64_t now_ns)
{
    struct pressure_step step =
        pressure_next(&deployments->pressure, &deployments->plan, *facts, now_ns);

    switch (step.verb) {
    case PRESSURE_NONE:
        break;
    case PRESSURE_STOP:
    case PRESSURE_RECYCLE:
    case PRESSURE_EVICT:
        events_add(&deployments->events, step.reason);
        if (step.replica->footprint.is_too_large)
            oom_rank(step.replica->owner);
        if (step.verb != PRESSURE_STOP && step.replica->state == PLAN_AWAKE) {
            plan_begin_stop(step.replica, step.verb == PRESSURE_RECYCLE, uv_hrtime());
            replica_close(step.replica->owner);
        } else {
            replica_stop(step.replica->owner, false);
        }
        return true;
    case PRESSURE_DROP_TEMPLATES:
        if (!launcher_unload(&deployments->launcher, needs_template)) {
            free(step.reason);
            facts->has_unused_templates = false;
            return true;
        }
        events_add(&deployments->events, step.reason);
        memory_scan_now(&deployments->scanner); /* The scan will show whether that was enough. */
        break;
    case PRESSURE_SCAN:
        memory_scan_now(&deployments->scanner);
        break;
    }
    return false;
}

void reclaim_run(struct deployments *deployments, uint64_t now_ns)
{
    const struct memory_scanner *scanner = &deployments->scanner;
    struct pressure_facts facts = {
        .others_bytes = scanner->others_bytes + *scanner->spilled_bytes,
        .transient_bytes = scanner->core_bytes + *scanner->spilled_bytes,
        .droppable_bytes = deployments->spec.memory_bytes ? 0 : scanner->last.droppable_bytes,
        .scanned_ns = scanner->complete_ns,
        .has_unused_templates = true,
    };

    count_imports(deployments, &facts);
    while (take_step(deployments, &facts, now_ns))
        continue;
    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        LIST_EACH (replica, &deployment->replicas, struct replica, link)
            cut_streams_in_the_way(replica, now_ns);
}
