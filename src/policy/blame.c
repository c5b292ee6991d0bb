#include "policy/blame.h"

#include "policy/pressure.h"

/* Parts of the budget. A replica that has grown by less than the second has not grown. */
enum { RECENT_PARTS = 20, DRIFT_PARTS = 1000 };

#define SUSPECT_NS SECONDS(2)

void blame_note_calm(struct plan *plan)
{
    uint64_t total_bytes = 0, most_bytes = plan->host_budget_bytes / RECENT_PARTS;

    EACH_PLANNED (replica, plan) {
        replica->footprint.calm_bytes =
            replica->footprint.is_seen ? replica->footprint.kept_bytes : 0;
        total_bytes += replica->footprint.recent_bytes;
    }
    if (total_bytes <= most_bytes)
        return;
    double part = (double)most_bytes / (double)total_bytes;
    EACH_PLANNED (replica, plan)
        replica->footprint.recent_bytes =
            (uint64_t)((double)replica->footprint.recent_bytes * part);
}

/* A first replica is started on a guess, so its load counts, unless it is the only replica. */
static uint64_t excess_bytes(const struct plan_replica *replica)
{
    const struct footprint *footprint = &replica->footprint;
    bool counts_load = footprint->is_first && replica->deployment->plan->replica_count > 1;

    return units_less(footprint->kept_bytes,
                      units_max(footprint->calm_bytes, counts_load ? 0 : footprint->loaded_bytes));
}

static struct plan_replica *find_among(struct plan *plan, bool with_state)
{
    struct plan_replica *culprit = NULL;
    uint64_t total_bytes = 0, most_bytes = 0;

    EACH_PLANNED (replica, plan) {
        const struct plan_deployment *deployment = replica->deployment;
        uint64_t bytes = excess_bytes(replica);
        if (replica->state != PLAN_AWAKE || !deployment->is_measured ||
            (deployment->needs.keeps_state && !with_state) ||
            bytes < plan->host_budget_bytes / DRIFT_PARTS)
            continue;
        total_bytes += bytes;
        bytes = units_max(bytes, replica->footprint.recent_bytes);
        if (bytes > most_bytes) {
            culprit = replica;
            most_bytes = bytes;
        }
    }
    return total_bytes >= plan->host_budget_bytes / BLAME_CAUSE_PARTS ? culprit : NULL;
}

static uint64_t gained_bytes(const struct plan_replica *replica)
{
    return units_less(replica->footprint.kept_bytes, replica->footprint.loaded_bytes);
}

struct plan_replica *blame_find_culprit(struct plan *plan)
{
    struct plan_replica *culprit = find_among(plan, false);

    if (!culprit)
        culprit = find_among(plan, true);
    if (!culprit)
        return NULL;
    /* The same code runs in each, and the one that has run it longest frees most. */
    struct plan_deployment *deployment = culprit->deployment;
    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link)
        if (replica->state == PLAN_AWAKE && gained_bytes(replica) > gained_bytes(culprit))
            culprit = replica;
    return culprit;
}

struct plan_replica *blame_find_suspect(struct plan *plan, uint64_t now_ns)
{
    struct plan_replica *suspect = NULL;
    uint64_t most_bytes = plan->host_budget_bytes / BLAME_CAUSE_PARTS;

    EACH_PLANNED (replica, plan) {
        const struct footprint *footprint = &replica->footprint;
        uint64_t bytes = units_max(footprint->recent_bytes, excess_bytes(replica)) +
                         footprint->own_bytes - footprint->kept_bytes;
        if (bytes > most_bytes && footprint_rose_within(footprint, SUSPECT_NS, now_ns)) {
            suspect = replica;
            most_bytes = bytes;
        }
    }
    return suspect;
}
