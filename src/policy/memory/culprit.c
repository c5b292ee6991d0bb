#include "policy/memory/culprit.h"

#include "policy/planner/protection.h"

/* Fractions of the budget: how much growth counts as recent, and how little is only noise. */
enum { RECENT_PARTS = 20, DRIFT_PARTS = 1000 };

#define SUSPECT_NS SECONDS(2)

void culprit_reset_baseline(struct plan *plan)
{
    uint64_t total_bytes = 0, most_bytes = plan->host_budget_bytes / RECENT_PARTS;

    PLAN_EACH_REPLICA (replica, plan) {
        replica->footprint.baseline_bytes =
            replica->footprint.is_seen ? replica->footprint.kept_bytes : 0;
        total_bytes += replica->footprint.recent_bytes;
    }
    if (total_bytes <= most_bytes)
        return;
    double part = (double)most_bytes / (double)total_bytes;
    PLAN_EACH_REPLICA (replica, plan)
        replica->footprint.recent_bytes =
            (uint64_t)((double)replica->footprint.recent_bytes * part);
}

/* Returns what a replica has gained since memory was sufficient. A first replica was started on a
 * guess, so its load counts too, unless it is the only replica on the machine. */
static uint64_t excess_bytes(const struct plan_replica *replica)
{
    const struct footprint *footprint = &replica->footprint;
    bool counts_load = footprint->is_first && replica->deployment->plan->replica_count > 1;

    return units_less(footprint->kept_bytes, units_max(footprint->baseline_bytes,
                                                       counts_load ? 0 : footprint->loaded_bytes));
}

/* Returns the deployment that grew most. Replicas are summed, since a leak may be spread thinly. */
static struct plan_deployment *find_among(struct plan *plan, bool with_state)
{
    struct plan_deployment *culprit = NULL;
    uint64_t total_bytes = 0, most_bytes = 0;

    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link) {
        uint64_t bytes = 0, recent_bytes = 0;

        LIST_EACH (replica, &deployment->replicas, struct plan_replica, link) {
            if (replica->state != PLAN_AWAKE)
                continue;
            bytes += excess_bytes(replica);
            recent_bytes += replica->footprint.recent_bytes;
        }
        if (!deployment->is_measured || (deployment->resources.keeps_state && !with_state) ||
            bytes < plan->host_budget_bytes / DRIFT_PARTS)
            continue;
        total_bytes += bytes;
        bytes = units_max(bytes, recent_bytes);
        if (bytes > most_bytes) {
            culprit = deployment;
            most_bytes = bytes;
        }
    }
    return total_bytes >= plan->host_budget_bytes / CULPRIT_GROWTH_PARTS ? culprit : NULL;
}

static uint64_t gained_bytes(const struct plan_replica *replica)
{
    return units_max(units_less(replica->footprint.kept_bytes, replica->footprint.loaded_bytes),
                     excess_bytes(replica));
}

struct plan_replica *culprit_find(struct plan *plan)
{
    struct plan_deployment *deployment = find_among(plan, false);
    struct plan_replica *culprit = NULL;

    if (!deployment)
        deployment = find_among(plan, true);
    if (!deployment)
        return NULL;
    /* All of them leak alike, so stop the one that frees most. */
    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link)
        if (replica->state == PLAN_AWAKE &&
            (!culprit || gained_bytes(replica) > gained_bytes(culprit)))
            culprit = replica;
    return culprit;
}

struct plan_replica *culprit_find_for_oom(struct plan *plan, bool is_importing, uint64_t now_ns)
{
    struct plan_replica *suspect = NULL;
    uint64_t most_bytes = plan->host_budget_bytes / CULPRIT_GROWTH_PARTS;

    PLAN_EACH_REPLICA (replica, plan) {
        const struct footprint *footprint = &replica->footprint;
        if (is_importing && protection_must_keep(replica))
            continue;
        uint64_t recent_bytes =
            now_ns < footprint->grew_ns + SUSPECT_NS ? footprint->recent_bytes : 0;
        uint64_t bytes = units_max(recent_bytes, excess_bytes(replica)) + footprint->own_bytes -
                         footprint->kept_bytes;
        if (bytes > most_bytes && footprint_rose_within(footprint, SUSPECT_NS, now_ns)) {
            suspect = replica;
            most_bytes = bytes;
        }
    }
    return suspect;
}
