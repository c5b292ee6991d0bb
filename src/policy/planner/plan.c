#include "policy/planner/plan.h"

#include "base/alloc.h"

#include <assert.h>
#include <stdlib.h>

void plan_init(struct plan *plan)
{
    *plan = (struct plan){
        .cores = 1, .host_budget_bytes = GIB(1) << 30, .max_wait_ns = PLAN_MAX_WAIT_NS};
    list_init(&plan->deployments);
}

void plan_fini(struct plan *plan)
{
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link) {
        LIST_EACH (replica, &deployment->replicas, struct plan_replica, link)
            free(replica);
        LIST_EACH (call, &deployment->callees, struct plan_call, of_caller)
            free(call);
        demand_fini(&deployment->demand);
        free(deployment);
    }
}

struct plan_deployment *plan_add_deployment(struct plan *plan, const char *name,
                                            const struct plan_resources *resources, uint64_t now_ns)
{
    struct plan_deployment *deployment = alloc_zeroed(1, sizeof *deployment);

    *deployment = (struct plan_deployment){.plan = plan,
                                           .name = name,
                                           .resources = *resources,
                                           .started_ns = now_ns,
                                           .starved_since_ns = NEVER};
    list_init(&deployment->callees);
    list_init(&deployment->callers);
    list_init(&deployment->replicas);
    demand_init(&deployment->demand, &deployment->resources.scaling, now_ns);
    list_append(&plan->deployments, &deployment->link);
    plan->deployment_count++;
    return deployment;
}

static void remove_call(struct plan_call *call)
{
    list_remove(&call->of_caller);
    list_remove(&call->of_callee);
    free(call);
}

void plan_remove_deployment(struct plan_deployment *deployment)
{
    struct plan *plan = deployment->plan;

    assert(list_empty(&deployment->replicas));
    LIST_EACH (call, &deployment->callees, struct plan_call, of_caller)
        remove_call(call);
    LIST_EACH (call, &deployment->callers, struct plan_call, of_callee)
        remove_call(call);
    list_remove(&deployment->link);
    plan->deployment_count--;
    LIST_EACH (other, &plan->deployments, struct plan_deployment, link) {
        if (other->wait.other == deployment)
            other->wait = (struct plan_reason){WHY_NOTHING};
        if (other->obstacle.holder == deployment)
            other->obstacle = (struct plan_blocker){PROTECTED_NOT};
    }
    demand_fini(&deployment->demand);
    free(deployment);
}

void plan_begin_canary(struct plan_deployment *deployment, const struct plan_deployment *before)
{
    struct scaling *scaling = &deployment->resources.scaling;
    uint64_t count = units_max(before ? plan_present(before) : 0, 1);

    scaling->initial_replicas = (uint32_t)units_max(scaling->initial_replicas, count);
    deployment->is_canary = scaling->max_replicas > 0;
    if (before) {
        deployment->host_bytes = before->host_bytes;
        deployment->gpu_bytes = deployment->resources.gpus ? before->gpu_bytes : 0;
    }
}

void plan_reconfigure(struct plan_deployment *deployment, const struct plan_resources *resources)
{
    struct plan_resources *ours = &deployment->resources;

    if (resources->scaling.min_replicas > ours->scaling.min_replicas)
        deployment->has_launched = false;
    ours->scaling = resources->scaling;
    ours->scaling.initial_replicas = 0;
    ours->max_host_bytes = resources->max_host_bytes;
    ours->is_pinned = resources->is_pinned;
    ours->keeps_state = resources->keeps_state;
    ours->cuts_streams = resources->cuts_streams;
    deployment->backoff = (struct backoff){0};
}

struct plan_call *plan_add_call(struct plan_deployment *caller, struct plan_deployment *callee,
                                bool is_declared)
{
    struct plan_call *call = alloc_zeroed(1, sizeof *call);

    *call = (struct plan_call){.caller = caller, .callee = callee, .is_declared = is_declared};
    list_append(&caller->callees, &call->of_caller);
    list_append(&callee->callers, &call->of_callee);
    return call;
}

/* ---- Questions ---- */

uint32_t plan_present(const struct plan_deployment *deployment)
{
    const uint32_t *counts = deployment->counts;
    return counts[PLAN_STARTING] + counts[PLAN_AWAKE] + counts[PLAN_WAKING];
}

bool plan_is_present(const struct plan_replica *replica)
{
    return replica->state == PLAN_STARTING || replica->state == PLAN_AWAKE ||
           replica->state == PLAN_WAKING;
}

uint32_t plan_kept(const struct plan_deployment *deployment)
{
    return plan_present(deployment) + deployment->counts[PLAN_PARKING] +
           deployment->counts[PLAN_PARKED];
}

bool plan_is_anyone_starting(const struct plan *plan)
{
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        if (deployment->counts[PLAN_STARTING])
            return true;
    return false;
}

uint64_t plan_parked_bytes(const struct plan_deployment *deployment)
{
    return deployment->gpu_bytes * deployment->resources.gpus;
}

uint64_t plan_checkpoint_bytes(const struct plan_replica *replica)
{
    enum plan_state state = replica->state;
    bool has_image = state == PLAN_PARKING || state == PLAN_PARKED || state == PLAN_WAKING;

    return has_image ? plan_parked_bytes(replica->deployment) : 0;
}

uint64_t plan_host_bytes(const struct plan_replica *replica)
{
    uint64_t each_bytes = replica->footprint.is_unreserved ? 0 : replica->deployment->host_bytes;

    return units_max(replica->host_bytes, each_bytes) + plan_checkpoint_bytes(replica);
}

bool plan_holds_seat(const struct plan_replica *replica)
{
    return replica->state != PLAN_PARKED && !replica->was_parked;
}

uint64_t plan_unresponsive_mask(const struct plan *plan)
{
    uint64_t mask = 0;

    for (unsigned i = 0; i < plan->gpu_count; i++)
        mask |= (uint64_t)(plan->gpus[i].is_unresponsive && plan_usable_bytes(&plan->gpus[i])) << i;
    return mask;
}

bool plan_has_requests(const struct plan_deployment *deployment)
{
    return deployment->demand.waiting || deployment->demand.running;
}

uint32_t plan_minimum(const struct plan_deployment *deployment)
{
    const struct scaling *scaling = &deployment->resources.scaling;
    return deployment->has_launched ? scaling->min_replicas : scaling_first_count(scaling);
}

uint32_t plan_pinned_count(const struct plan_deployment *deployment)
{
    return deployment->resources.is_pinned ? deployment->resources.scaling.min_replicas : 0;
}

static uint64_t known_gpu_bytes(const struct plan_deployment *deployment)
{
    return deployment->resources.gpu_bytes
               ? units_max(deployment->resources.gpu_bytes, deployment->overflow_gpu_bytes)
               : deployment->gpu_bytes;
}

bool plan_is_larger(const struct plan_deployment *this, const struct plan_deployment *that)
{
    uint32_t shares = this->resources.share * this->resources.gpus;
    uint32_t others = that->resources.share * that->resources.gpus;

    return shares != others ? shares > others : known_gpu_bytes(this) > known_gpu_bytes(that);
}

bool plan_has_calls(const struct plan_deployment *deployment)
{
    return !list_empty(&deployment->callers) || !list_empty(&deployment->callees);
}

bool plan_is_guess(const struct plan_deployment *deployment)
{
    return !deployment->is_measured && !deployment->resources.gpu_bytes;
}

bool plan_is_busy(const struct plan_deployment *deployment, enum plan_busyness how)
{
    if (!deployment->demand.running)
        return how == BUSY_AT_ALL && deployment->demand.waiting && plan_present(deployment);
    bool could_lend =
        deployment->resources.gpus && !plan_pinned_count(deployment) && !deployment->is_immovable;
    return how != BUSY_ON_A_SEAT || could_lend || plan_busy_caller(deployment, how);
}

struct plan_deployment *plan_busy_caller(const struct plan_deployment *callee,
                                         enum plan_busyness how)
{
    LIST_EACH (call, &callee->callers, struct plan_call, of_callee)
        if (call->is_declared && plan_is_busy(call->caller, how))
            return call->caller;
    return NULL;
}

static bool may_be_called(const struct plan_deployment *callee, uint64_t visit)
{
    LIST_EACH (call, &callee->callers, struct plan_call, of_callee) {
        struct plan_deployment *caller = call->caller;
        if (!call->is_declared || caller->upward_mark == visit)
            continue;
        caller->upward_mark = visit;
        if (plan_is_busy(caller, caller->is_suspended ? BUSY_RUNNING : BUSY_AT_ALL) ||
            may_be_called(caller, visit))
            return true;
    }
    return false;
}

bool plan_may_be_called(const struct plan_deployment *callee)
{
    return may_be_called(callee, ++callee->plan->marks);
}

struct plan_deployment *plan_waiting_caller(const struct plan_deployment *callee)
{
    LIST_EACH (call, &callee->callers, struct plan_call, of_callee)
        if (call->unanswered)
            return call->caller;
    return NULL;
}

/* Whether a caller that is vacating, or else one that has a replica leaving, awaits its answer. */
static bool holds_up(const struct plan_deployment *callee, bool of_vacating, uint64_t visit)
{
    LIST_EACH (call, &callee->callers, struct plan_call, of_callee) {
        const uint32_t *counts = call->caller->counts;
        if (!call->unanswered || call->caller->upward_mark == visit)
            continue;
        call->caller->upward_mark = visit;
        if ((of_vacating ? call->caller->is_unloading
                         : counts[PLAN_PARKING] + counts[PLAN_STOPPING]) ||
            holds_up(call->caller, of_vacating, visit))
            return true;
    }
    return false;
}

bool plan_holds_up_caller(const struct plan_deployment *callee)
{
    if (callee->is_unloading)
        return holds_up(callee, true, ++callee->plan->marks);
    return plan_waiting_caller(callee);
}

bool plan_holds_up_leaver(const struct plan_deployment *callee)
{
    return holds_up(callee, false, ++callee->plan->marks);
}

bool plan_wants_more(const struct plan_deployment *deployment)
{
    const struct scaling *scaling = &deployment->resources.scaling;
    uint32_t present = plan_present(deployment), waiting = deployment->demand.waiting;

    if (waiting && present < units_max(scaling->min_replicas, 1))
        return true;
    return (waiting || present < scaling->max_replicas) &&
           demand_wanted(&deployment->demand) > present;
}

bool plan_is_stable(const struct plan_deployment *deployment)
{
    return deployment->has_launched && !deployment->counts[PLAN_STARTING];
}

bool plan_awaits_room(enum plan_why why)
{
    return why == WHY_NO_SEAT || why == WHY_NO_HOST_MEMORY || why == WHY_AWAITING_CALLEE;
}

bool plan_lacks_room(const struct plan_deployment *deployment)
{
    return plan_awaits_room(deployment->wait.why) || deployment->wait.why >= WHY_NEVER_FITS;
}

uint64_t plan_usable_bytes(const struct plan_gpu *gpu)
{
    return units_less(gpu->total_bytes, gpu->foreign_bytes);
}

uint64_t plan_gpu_bytes(const struct plan_deployment *deployment, const struct plan_gpu *gpu)
{
    const struct plan_resources *resources = &deployment->resources;
    uint64_t bytes = known_gpu_bytes(deployment);

    if (plan_is_guess(deployment)) {
        uint32_t share = resources->has_default_share ? PLAN_WHOLE / 2 : resources->share;
        bytes = units_max(bytes, plan_usable_bytes(gpu) / PLAN_WHOLE * share);
    }
    return units_max(bytes, deployment->failed_gpu_bytes);
}

/* ---- Requests ---- */

static bool lacks_callee(const struct plan_deployment *deployment)
{
    LIST_EACH (call, &deployment->callees, struct plan_call, of_caller)
        if (call->is_declared && !plan_present(call->callee) && !call->callee->is_polled)
            return true;
    return false;
}

bool plan_on_demand(struct plan_deployment *deployment, uint32_t waiting, uint32_t running,
                      uint64_t now_ns)
{
    uint32_t present = plan_present(deployment);
    bool is_first = waiting && !deployment->demand.waiting && !deployment->counts[PLAN_AWAKE];
    bool is_done = deployment->is_next_victim && deployment->demand.running && !running && !waiting;

    demand_observe(&deployment->demand, waiting, running, present, now_ns);
    efficiency_observe(&deployment->gain, deployment->counts[PLAN_AWAKE], waiting > 0, now_ns);
    return is_first || is_done || (!deployment->is_polled && plan_wants_more(deployment)) ||
           (plan_is_busy(deployment, BUSY_AT_ALL) && lacks_callee(deployment));
}

void plan_on_finished(struct plan_deployment *deployment, uint64_t run_ns)
{
    demand_on_finished(&deployment->demand, run_ns);
    efficiency_on_finished(&deployment->gain);
    deployment->backlog -= deployment->backlog > 0;
}

/* ---- Replicas ---- */

struct plan_replica *plan_add_replica(struct plan_deployment *deployment, uint64_t gpu_mask,
                                      uint64_t now_ns)
{
    struct plan_replica *replica = alloc_zeroed(1, sizeof *replica);

    *replica = (struct plan_replica){.deployment = deployment,
                                     .state = PLAN_STARTING,
                                     .since_ns = now_ns,
                                     .used_ns = now_ns,
                                     .gpu_mask = gpu_mask};
    list_append(&deployment->replicas, &replica->link);
    deployment->counts[PLAN_STARTING]++;
    deployment->plan->replica_count++;
    return replica;
}

void plan_enter(struct plan_replica *replica, enum plan_state state, uint64_t now_ns)
{
    assert(replica->state != PLAN_STOPPING || (replica->may_reopen && state == PLAN_AWAKE));
    replica->deployment->counts[replica->state]--;
    replica->deployment->counts[state]++;
    replica->was_parked = replica->state == PLAN_PARKED && state == PLAN_STOPPING;
    replica->may_reopen &= state == PLAN_STOPPING;
    replica->state = state;
    replica->since_ns = now_ns;
}

/* A first start reads its weights from the disk, so later times soon count for more. */
static void note_time(uint64_t *mean_ns, uint64_t took_ns)
{
    *mean_ns = units_max(*mean_ns ? (*mean_ns + took_ns) / 2 : took_ns, 1);
}

void plan_on_awake(struct plan_replica *replica, uint64_t took_ns, uint64_t now_ns)
{
    struct plan_deployment *deployment = replica->deployment;

    assert(replica->state == PLAN_STARTING || replica->state == PLAN_WAKING);
    deployment->is_canary = false;
    if (replica->state == PLAN_STARTING && deployment->is_measured)
        deployment->failed_gpu_bytes = 0;
    note_time(replica->state == PLAN_STARTING ? &deployment->start_ns : &deployment->wake_ns,
              took_ns);
    plan_enter(replica, PLAN_AWAKE, now_ns);
    deployment->plan->come_ns += ((double)took_ns - deployment->plan->come_ns) / 10;
    deployment->backlog = deployment->demand.waiting;
    replica->used_ns = replica->awake_ns = now_ns;
    replica->patience_ns = 0;
    demand_record_needed(&deployment->demand, plan_present(deployment), now_ns);
}

void plan_on_parked(struct plan_replica *replica, uint64_t took_ns, uint64_t now_ns)
{
    assert(replica->state == PLAN_PARKING);
    note_time(&replica->deployment->park_ns, took_ns);
    plan_enter(replica, PLAN_PARKED, now_ns);
}

/* It does not begin a new turn. */
void plan_on_reopened(struct plan_replica *replica, uint64_t now_ns)
{
    struct plan_deployment *deployment = replica->deployment;

    if (replica->state == PLAN_WAKING) {
        replica->used_ns = replica->awake_ns = now_ns;
        demand_record_needed(&deployment->demand, plan_present(deployment), now_ns);
    }
    plan_enter(replica, PLAN_AWAKE, replica->awake_ns);
}

void plan_on_still_parked(struct plan_replica *replica, uint64_t now_ns)
{
    assert(replica->state == PLAN_WAKING);
    plan_enter(replica, PLAN_PARKED, now_ns);
}

void plan_begin_drain(struct plan_replica *replica, enum plan_state state, uint64_t now_ns)
{
    assert(replica->state == PLAN_AWAKE);
    plan_enter(replica, state, now_ns);
    replica->may_reopen = true;
    replica->is_surplus = replica->is_recycling = false;
    replica->ignores_background_work = replica->has_background_work && state == PLAN_PARKING;
}

void plan_on_stopping(struct plan_replica *replica, uint64_t now_ns)
{
    replica->may_reopen = false;
    if (replica->state != PLAN_STOPPING)
        plan_enter(replica, PLAN_STOPPING, now_ns);
}

void plan_on_gone(struct plan_replica *replica)
{
    replica->deployment->counts[replica->state]--;
    replica->deployment->plan->replica_count--;
    list_remove(&replica->link);
    free(replica);
}

void plan_on_measured(struct plan_deployment *deployment, uint64_t gpu_bytes, uint64_t host_bytes)
{
    if (!deployment->is_measured) { /* Its figures were estimates until now. */
        deployment->gpu_bytes = deployment->overflow_gpu_bytes;
        deployment->host_bytes = deployment->failed_gpu_bytes = 0;
    }
    deployment->is_measured = true;
    deployment->gpu_bytes = units_max(deployment->gpu_bytes, gpu_bytes);
    deployment->host_bytes = units_max(deployment->host_bytes, host_bytes);
}

/* What its neighbours left it, on the GPU where that was least. */
static uint64_t bytes_left_to(const struct plan_replica *replica)
{
    const struct plan *plan = replica->deployment->plan;
    uint64_t least = UINT64_MAX;

    for (unsigned index = 0; index < plan->gpu_count; index++) {
        if (!(replica->gpu_mask >> index & 1))
            continue;
        uint64_t left = plan_usable_bytes(&plan->gpus[index]);
        LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
            LIST_EACH (other, &deployment->replicas, struct plan_replica, link)
                if (other != replica && other->gpu_mask >> index & 1 && plan_holds_seat(other))
                    left = units_less(left, plan_gpu_bytes(deployment, &plan->gpus[index]));
        least = units_min(least, left);
    }
    return least;
}

bool plan_on_out_of_memory(struct plan_replica *replica)
{
    struct plan_deployment *deployment = replica->deployment;
    struct plan *plan = deployment->plan;
    uint64_t had = bytes_left_to(replica), most = 0;

    if (!replica->gpu_mask)
        return false;
    for (unsigned index = 0; index < plan->gpu_count; index++)
        most = units_max(most, plan_usable_bytes(&plan->gpus[index]));
    if (!replica->has_shared_gpu && had + most / 16 >= most)
        return false;

    /* Each failure asks for more than the last, so the tries are few. */
    had = units_max(had, deployment->failed_gpu_bytes);
    if (replica->state == PLAN_STARTING) {
        deployment->failed_gpu_bytes = units_min(had + most / 16, most);
        return true;
    }
    bool has_neighbours = false;
    for (unsigned index = 0; index < plan->gpu_count; index++) {
        struct plan_gpu *gpu = &plan->gpus[index];
        if (replica->gpu_mask >> index & 1 && had < plan_usable_bytes(gpu))
            has_neighbours = gpu->has_overflowed = true;
    }
    if (has_neighbours) {
        deployment->overflow_gpu_bytes = units_max(deployment->overflow_gpu_bytes, had + 1);
        deployment->gpu_bytes = units_max(deployment->gpu_bytes, had + 1);
    }
    return has_neighbours;
}
