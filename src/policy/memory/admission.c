#include "policy/memory/admission.h"

/* Until measured after real work, a replica is assumed to grow by this, or its size if more. */
#define WORST_GROWTH_BYTES GIB(2)

#define LOADING_EXTRA_MIN_BYTES MIB(16) /* A load that needs less extra is not delayed. */

/* The longest that a growing replica is denied requests, while another exits to free memory. The
 * pause must end, because the requests that hold the memory may be waiting for the paused
 * replica. */
#define PAUSE_MAX_NS SECONDS(5)

bool admission_delays_load(struct plan_replica *replica)
{
    replica->awaits_memory = replica->deployment->loading_extra_bytes > LOADING_EXTRA_MIN_BYTES;
    return replica->awaits_memory;
}

struct plan_replica *admission_next_to_load(struct plan *plan)
{
    uint64_t free_bytes = plan_free_host_bytes(plan), extra_bytes = 0;

    PLAN_EACH_REPLICA (replica, plan)
        if (replica->state == PLAN_STARTING && !replica->awaits_memory)
            extra_bytes += replica->deployment->loading_extra_bytes;

    PLAN_EACH_REPLICA (replica, plan) {
        bool fits = extra_bytes + replica->deployment->loading_extra_bytes <= free_bytes;
        if (replica->state == PLAN_STARTING && replica->awaits_memory && (fits || !extra_bytes)) {
            replica->awaits_memory = false;
            return replica;
        }
    }
    return NULL;
}

static uint64_t worst_growth_bytes(const struct plan_deployment *deployment)
{
    return deployment->is_warm ? 0 : units_max(WORST_GROWTH_BYTES, deployment->host_bytes);
}

static bool has_admitted(const struct plan_deployment *deployment)
{
    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link)
        if (replica->footprint.is_admitted && plan_is_present(replica))
            return true;
    return false;
}

struct plan_replica *admission_admit(struct plan *plan, uint64_t limit_bytes)
{
    uint64_t used_bytes = plan->host_overhead_bytes, worst_total = 0;

    /* A stopping replica counts as gone, and one that is not admitted cannot grow. */
    PLAN_EACH_REPLICA (replica, plan) {
        if (replica->state != PLAN_STOPPING)
            used_bytes += replica->footprint.is_admitted
                              ? plan_host_bytes(replica)
                              : replica->host_bytes + plan_checkpoint_bytes(replica);
        if (replica->footprint.is_admitted && plan_is_present(replica))
            worst_total += worst_growth_bytes(replica->deployment);
    }

    PLAN_EACH_REPLICA (replica, plan) {
        const struct plan_deployment *deployment = replica->deployment;
        if (replica->footprint.is_admitted || !plan_is_present(replica))
            continue;
        uint64_t after_bytes = used_bytes + plan_host_bytes(replica) - replica->host_bytes;
        uint64_t worst = deployment->is_warm ? 0 : worst_total + worst_growth_bytes(deployment);

        if (after_bytes + worst <= limit_bytes || !has_admitted(deployment)) {
            replica->footprint.is_admitted = true;
            used_bytes = after_bytes;
            worst_total += worst_growth_bytes(deployment);
        } else if (deployment->is_warm && replica->state == PLAN_AWAKE) {
            return replica;
        }
    }
    return NULL;
}

void admission_pause(struct plan *plan, uint64_t short_since_ns, uint64_t now_ns)
{
    bool may_pause = short_since_ns && now_ns < short_since_ns + PAUSE_MAX_NS;

    PLAN_EACH_REPLICA (replica, plan) {
        struct footprint *footprint = &replica->footprint;
        footprint->is_paused = may_pause && replica->state == PLAN_AWAKE && footprint->started &&
                               (footprint->is_paused ||
                                footprint_rose_within(footprint, FOOTPRINT_GROWING_NS, now_ns));
    }
}
