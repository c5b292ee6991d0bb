#include "core/replica_memory.h"

#include "core/replica.h"
#include "core/request.h"
#include "machine/memory.h"

/* What may stay open for days must not hide a leak. Its work, like a framework's task, is taken to
 * have begun when the replica last sent anything. */
static uint64_t busy_since_ns(const struct replica *replica, uint64_t now_ns)
{
    LIST_EACH (request, &replica->requests, struct request, in_replica)
        if (!request->websocket && now_ns < request->started_ns + FOOTPRINT_SCRATCH_MAX_NS)
            return request->started_ns;
    return replica_running(replica) ? units_max(replica->used_ns, replica->since_ns) : 0;
}

/* The figures are from when it had `replica->anonymous_bytes`. */
static bool observe(struct replica *replica, uint64_t pss_bytes, uint64_t own_bytes)
{
    struct plan_replica *planned = replica->planned;
    struct footprint *footprint = &planned->footprint, before = *footprint;
    uint64_t then_bytes = replica->anonymous_bytes, now_ns = uv_hrtime();
    uint64_t now_bytes = memory_anonymous_bytes(replica->process->pid);

    if (!now_bytes) /* It is exiting, or we are out of descriptors. */
        now_bytes = then_bytes;
    replica->anonymous_bytes = now_bytes;
    replica->is_scanned = true;
    planned->host_bytes = units_less(pss_bytes + now_bytes, then_bytes);
    footprint->answered = replica->answered;
    footprint->busy_since_ns = busy_since_ns(replica, now_ns);
    footprint_observe(footprint, units_less(own_bytes + now_bytes, then_bytes), now_ns);
    replica_note_measured(replica);
    return footprint->own_bytes != before.own_bytes || footprint->kept_bytes != before.kept_bytes ||
           footprint->is_warm != before.is_warm;
}

/* Until it is surveyed, it has at least what it has beyond its template. */
static bool glimpse(struct replica *replica)
{
    struct footprint *footprint = &replica->planned->footprint;
    pid_t source = replica->process->template_pid;
    uint64_t inherited_bytes = source ? memory_anonymous_bytes(source) : 0;
    uint64_t before_bytes = footprint->own_bytes;

    if (source && !inherited_bytes)
        return false;
    footprint_observe_rough(footprint,
                      units_less(memory_anonymous_bytes(replica->process->pid), inherited_bytes),
                      uv_hrtime());
    return footprint->own_bytes != before_bytes;
}

bool gauge_look(struct replica *replica)
{
    const struct plan_replica *planned = replica->planned;

    if (!replica->process || !replica->process->pid)
        return false;
    if (!replica->is_scanned)
        return plan_is_present(planned) && glimpse(replica);
    return replica->state == PLAN_AWAKE &&
           observe(replica, planned->host_bytes, planned->footprint.own_bytes);
}

void gauge_note_loaded(struct replica *replica)
{
    replica->anonymous_bytes = memory_anonymous_bytes(replica->process->pid);
    replica->deployment->planned->loading_extra_bytes = memory_below_peak_bytes(replica->process->pid);
}

static void note_first_survey(struct replica *replica, const struct memory_use *use)
{
    struct footprint *footprint = &replica->planned->footprint;
    const struct plan_deployment *planned = replica->deployment->planned;

    footprint->is_first = !planned->is_measured;
    footprint->loaded_bytes = use->private_bytes;
    footprint->was_seen_late = footprint->started;
    if (footprint->was_seen_late && replica->anonymous_bytes)
        footprint->loaded_bytes = units_less(
            use->private_bytes, units_less(use->anonymous_bytes, replica->anonymous_bytes));
    if (footprint->was_seen_late && planned->is_measured)
        footprint->loaded_bytes =
            units_min(footprint->loaded_bytes, planned->estimate.loaded_bytes);
    replica->deployment->loaded_bytes = footprint->loaded_bytes;
    /* Shared memory that it began with may be weights that all map. What it adds is its own. */
    replica->loaded_shmem_bytes = use->shmem_bytes;
}

void gauge_note_survey(struct replica *replica, const struct memory_use *use)
{
    if (!replica->is_scanned)
        note_first_survey(replica, use);
    uint64_t own_bytes =
        use->private_bytes + units_less(use->shmem_bytes, replica->loaded_shmem_bytes);

    replica->shared_bytes = units_less(use->resident_bytes, own_bytes);
    replica->anonymous_bytes = use->anonymous_bytes;
    observe(replica, use->pss_bytes, own_bytes);
}
