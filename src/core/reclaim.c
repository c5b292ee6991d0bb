#include "core/reclaim.h"

#include "base/log.h"
#include "core/departure.h"
#include "core/replica_memory.h"
#include "core/oom.h"
#include "core/request.h"
#include "core/seat.h"
#include "policy/memory/admission.h"

#include <stdlib.h>

static bool is_dormant(const struct deployment *deployment)
{
    return list_empty(&deployment->replicas) && !plan_has_requests(deployment->planned);
}

/* Returns whether there were any. */
static bool drop_unused_templates(struct deployments *deployments)
{
    bool found = false;

    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        found |= is_dormant(deployment) && branch_unload(&deployment->branch);
    LIST_EACH (template, &deployments->loader->templates.all, struct template, link) {
        bool is_unused = template->state == TEMPLATE_FORKING;
        LIST_EACH (deployment, &deployments->all, struct deployment, link)
            is_unused &=
                (deployment->template != template && deployment->template->stem != template) ||
                is_dormant(deployment);
        if (is_unused)
            template_unload(template);
        found |= is_unused;
    }
    return found;
}

static void update_estimate(struct deployment *deployment, uint64_t now_ns)
{
    struct estimate_facts facts = {.requests = deployment->requests};

    LIST_EACH (replica, &deployment->replicas, struct replica, link) {
        if (replica->state == PLAN_AWAKE && !replica->anonymous_bytes) {
            gauge_note_loaded(replica);
            oom_rank(replica);
        }
        if (replica->state != PLAN_STOPPING && replica->is_scanned && !replica->is_measuring)
            facts.gpu_bytes = units_max(facts.gpu_bytes, seat_settle_bytes(replica));
    }
    estimate_update(deployment->planned, facts, now_ns);
}

/* The process that imported an app becomes its first replica, so that replica needs only the rest
 * of its estimate. */
static uint64_t count_promised(const struct deployments *deployments)
{
    const struct memory_scanner *survey = &deployments->scanner;
    uint64_t bytes = 0;

    LIST_EACH (template, &deployments->loader->templates.all, struct template, link) {
        uint64_t spare_bytes = memory_scanner_private_bytes(survey, template->spare), wanted_bytes = 0;
        if (!spare_bytes)
            continue;
        LIST_EACH (deployment, &deployments->all, struct deployment, link) {
            const struct plan_deployment *planned = deployment->planned;
            if (deployment->template == template &&
                (planned->is_canary || plan_has_requests(planned)))
                wanted_bytes = units_max(wanted_bytes, planned->host_bytes);
        }
        bytes += units_min(spare_bytes, wanted_bytes);
    }
    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        LIST_EACH (replica, &deployment->replicas, struct replica, link)
            if (!replica->is_scanned)
                bytes += units_min(memory_scanner_private_bytes(survey, replica->process),
                                   deployment->planned->host_bytes);
    return bytes;
}

static uint64_t count_imports(const struct deployments *deployments)
{
    uint64_t bytes = 0;

    LIST_EACH (template, &deployments->loader->templates.all, struct template, link) {
        bytes += memory_scanner_private_bytes(&deployments->scanner, template->spare);
        if (template->state == TEMPLATE_LOADING)
            bytes += memory_scanner_private_bytes(&deployments->scanner, template->process);
    }
    return bytes;
}

/* Whether requests wait for a deployment that has no replica, and no room for one yet. */
static bool is_anyone_shut_out(const struct plan *plan)
{
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        if (deployment->starved_since_ns != NEVER &&
            (deployment->wait.why == WHY_MAKING_WAY || deployment->wait.why == WHY_NO_HOST_MEMORY))
            return true;
    return false;
}

/* One open stream would otherwise keep the budget full, and the app down, until the hang timeout.
 * They end as they do at a stop. */
static void end_streams(struct replica *replica, uint64_t now_ns)
{
    bool is_overdue =
        now_ns >= units_after(replica->since_ns, replica->deployment->spec->drain_timeout_ns);

    LIST_EACH (request, &replica->requests, struct request, in_replica) {
        if (!request->websocket && !(request->status && is_overdue))
            continue;
        log_warning(REPLICA_NAME " cuts a stream, since requests wait for the memory that it holds",
                    REPLICA_NAME_ARGS(replica));
        request_fail(request, 503, "The replica is leaving.");
    }
}

/* Returns whether to ask for another step. */
static bool take_step(struct deployments *deployments, struct pressure_step step,
                      struct pressure_facts *facts)
{
    switch (step.verb) {
    case PRESSURE_NONE:
        break;
    case PRESSURE_STOP:
    case PRESSURE_RECYCLE:
    case PRESSURE_EVICT:
        events_add(&deployments->events, step.reason);
        if (step.replica->footprint.is_too_large)
            oom_rank(step.replica->owner);
        if (step.verb == PRESSURE_EVICT)
            replica_evict(step.replica->owner);
        else if (step.verb == PRESSURE_RECYCLE)
            replica_recycle(step.replica->owner);
        else
            replica_stop(step.replica->owner, false);
        return true;
    case PRESSURE_DROP_TEMPLATES:
        if (!drop_unused_templates(deployments)) {
            free(step.reason);
            facts->has_unused_templates = false;
            return true;
        }
        events_add(&deployments->events, step.reason);
        memory_scan_now(&deployments->scanner); /* It will say whether that was enough. */
        break;
    case PRESSURE_SCAN:
        memory_scan_now(&deployments->scanner);
        break;
    }
    return false;
}

static void open_or_close(struct replica *replica)
{
    bool is_open = admission_is_open(replica->planned);

    if (is_open && replica->awaits_admission) {
        replica_admit(replica);
    } else if (!is_open && !replica->awaits_admission) {
        replica->awaits_admission = true;
        consumers_close(replica);
    }
}

void reclaim_run(struct deployments *deployments, uint64_t now_ns)
{
    struct plan *plan = &deployments->loader->plan;
    struct pressure *pressure = &deployments->tick.pressure;
    const struct memory_scanner *survey = &deployments->scanner;
    struct pressure_facts facts = {
        .others_bytes = survey->others_bytes + memory_scanner_spilled_bytes(survey),
        .transient_bytes =
            survey->core_bytes + memory_scanner_spilled_bytes(survey) + count_imports(deployments),
        .pending_replica_bytes = count_promised(deployments),
        .droppable_bytes = survey->droppable_bytes,
        .scanned_ns = survey->complete_ns,
        .has_unused_templates = true,
    };

    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        update_estimate(deployment, now_ns);
    while (take_step(deployments, pressure_next(pressure, plan, facts, now_ns), &facts))
        continue;
    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        LIST_EACH (replica, &deployment->replicas, struct replica, link) {
            open_or_close(replica);
            if (replica->planned->footprint.is_too_large && is_anyone_shut_out(plan))
                end_streams(replica, now_ns);
        }
    for (struct plan_replica *next; (next = admission_next_to_load(plan));)
        replica_load(next->owner);
}
