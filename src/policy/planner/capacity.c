#include "policy/planner/capacity.h"

#include "base/alloc.h"
#include "policy/planner/cost.h"
#include "policy/planner/protection.h"

#include <math.h>
#include <stdlib.h>

struct amount pool_need(const struct capacity_pool *pool, const struct plan_deployment *deployment)
{
    if (!pool->gpu)
        return (struct amount){0, (int64_t)deployment->host_bytes};
    return (struct amount){pool->gpu->is_exclusive ? PLAN_WHOLE : deployment->resources.share,
                                (int64_t)plan_gpu_bytes(deployment, pool->gpu)};
}

struct amount pool_held(const struct capacity_pool *pool, const struct plan_replica *replica)
{
    if (pool->gpu)
        return pool_need(pool, replica->deployment);
    if (replica->was_parked) /* It has been killed, which frees memory faster than any use. */
        return (struct amount){0};
    return (struct amount){0, (int64_t)plan_host_bytes(replica)};
}

static uint64_t seats_of(const struct plan_replica *replica)
{
    return plan_holds_seat(replica) ? replica->gpu_mask : 0;
}

static void open_pool(struct capacity_pool *pool, const struct plan_gpu *gpu, size_t capacity,
                      int64_t bytes)
{
    struct amount all = {PLAN_WHOLE, bytes};
    struct plan_replica **holders = alloc_resize(NULL, capacity * sizeof(void *));
    *pool = (struct capacity_pool){gpu, all, all, all, holders};
}

static void enrol(struct capacity_pool *pool, struct plan_replica *replica)
{
    struct amount held = pool_held(pool, replica);

    pool->holders[pool->holder_count++] = replica;
    if (!plan_is_present(replica)) {
        pool->holders[pool->holder_count - 1] = pool->holders[pool->going_count];
        pool->holders[pool->going_count++] = replica;
    }
    amount_add(&pool->now, held, -1);
    amount_add(&pool->later, held, -1);
    if (replica->promise == FATE_STAYS)
        amount_add(&pool->unpinned, held, -1);
    if (pool->gpu && pool->holder_count > 1)
        replica->has_shared_gpu = pool->holders[0]->has_shared_gpu = pool->holders[1]->has_shared_gpu = true;
}

struct traffic traffic_of(const struct plan_deployment *deployment, uint64_t now_ns)
{
    const struct demand *demand = &deployment->demand;
    double part = demand_liveliness(demand, now_ns) / fmax(plan_kept(deployment), 1);
    double run_s = demand->run_ns / 1e9, swap_s = units_seconds(cost_swap_ns(deployment));
    double size = (double)preemption_weight(deployment, false) / PLAN_WHOLE / deployment->resources.gpus;
    double rate = demand_pace(demand) * part;

    return (struct traffic){size * part, demand->waiting * part, rate,
                                 fmin(1, rate * (run_s / demand->slots + swap_s)) *
                                     (run_s + swap_s)};
}

static void count_residents(struct capacity *room, const struct plan_deployment *deployment)
{
    struct traffic traffic = traffic_of(deployment, room->now_ns);

    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link)
        for (uint64_t mask = replica->state == PLAN_STOPPING ? 0 : replica->gpu_mask; mask;)
            traffic_add(&capacity_next_gpu(room, &mask)->residents, traffic, +1);
}

void capacity_init(struct capacity *room, struct plan *plan, uint64_t now_ns)
{
    uint64_t swapping_bytes = 0;

    room->plan = plan;
    room->now_ns = now_ns;
    room->silent_mask = plan_unresponsive_mask(plan);
    room->victims = alloc_resize(NULL, plan->replica_count * sizeof *room->victims);
    room->victim_count = room->effort = 0;

    /* One long array for each pool is cheaper than counting, as most of it is never touched. */
    open_pool(&room->host, NULL, plan->replica_count,
              (int64_t)plan->host_budget_bytes - (int64_t)plan->host_overhead_bytes);
    for (unsigned i = 0; i < plan->gpu_count; i++) {
        open_pool(&room->gpus[i], &plan->gpus[i], plan->replica_count,
                  (int64_t)plan_usable_bytes(&plan->gpus[i]));
        if (plan->gpus[i].is_unresponsive)
            room->gpus[i].now.share = room->gpus[i].later.share = 0;
    }

    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link) {
        uint32_t pinned = plan_pinned_count(deployment);
        deployment->assured = deployment->staying = plan_present(deployment);
        deployment->staying_awake = deployment->counts[PLAN_AWAKE];
        if (deployment->resources.gpus && plan_kept(deployment))
            count_residents(room, deployment);
        LIST_EACH (replica, &deployment->replicas, struct plan_replica, link) {
            bool is_for_good = pinned && plan_is_present(replica);
            pinned -= is_for_good;
            replica->promise = is_for_good ? FATE_STAYS : FATE_UNDECIDED;
            replica->is_chosen_to_wake = false;
            enrol(&room->host, replica);
            for (uint64_t mask = seats_of(replica); mask;)
                enrol(capacity_next_gpu(room, &mask), replica);
            if (replica->gpu_mask & room->silent_mask && plan_is_present(replica))
                replica->promise = FATE_STAYS;
            swapping_bytes += replica->state == PLAN_PARKED ? 0 : plan_checkpoint_bytes(replica);
        }
    }
    plan->parking_bytes = room->host.now.bytes + (int64_t)swapping_bytes;
}

void capacity_fini(struct capacity *room)
{
    for (unsigned i = 0; i < room->plan->gpu_count; i++)
        free(room->gpus[i].holders);
    free(room->host.holders);
    free(room->victims);
}

void capacity_set_fate(struct capacity *room, struct plan_replica *replica, enum plan_fate promise)
{
    struct plan_deployment *holder = replica->deployment;
    int seats = (promise >= FATE_LOSES_SEAT) - (replica->promise >= FATE_LOSES_SEAT);
    int memory = (promise == FATE_LOSES_ALL) - (replica->promise == FATE_LOSES_ALL);
    int images = (promise == FATE_LOSES_SEAT) - (replica->promise == FATE_LOSES_SEAT);

    if (replica->state == PLAN_AWAKE && protection_must_keep(replica)) {
        struct amount image = {0, (int64_t)plan_parked_bytes(holder)};
        amount_add(&room->host.now, image, -images);
        amount_add(&room->host.later, image, -images);
    }
    replica->promise = promise;
    holder->staying -= (uint32_t)(seats * plan_is_present(replica));
    holder->staying_awake -= (uint32_t)(seats * (replica->state == PLAN_AWAKE));
    for (uint64_t mask = seats_of(replica); mask;) {
        struct capacity_pool *pool = capacity_next_gpu(room, &mask);
        amount_add(&pool->later, pool_held(pool, replica), seats);
    }
    if (memory)
        amount_add(&room->host.later, pool_held(&room->host, replica), memory);
}

int64_t capacity_free_host_bytes(const struct capacity *room)
{
    const struct capacity_pool *host = &room->host;
    return host->now.bytes < host->later.bytes ? host->now.bytes : host->later.bytes;
}

bool capacity_may_drop(const struct plan_replica *replica)
{
    return replica->state == PLAN_PARKED && !replica->promise && !protection_must_keep(replica);
}

/* ---- Searching ---- */

/* Whether the host has room to park it, if other parked replicas are dropped. */
static bool has_room_to_park(const struct capacity *room, const struct bid *claim,
                             const struct plan_replica *replica)
{
    const struct capacity_pool *host = &room->host;
    int64_t bytes = (int64_t)(plan_parked_bytes(replica->deployment) - plan_checkpoint_bytes(replica));
    int64_t spare = capacity_free_host_bytes(room);

    for (size_t i = 0; i < host->going_count && spare < bytes; i++)
        if (capacity_may_drop(host->holders[i]) && host->holders[i]->deployment->mark != claim->family)
            spare += pool_held(host, host->holders[i]).bytes;
    return spare >= bytes;
}

static enum plan_protection find_hold(const struct capacity *room, const struct capacity_pool *pool,
                                const struct bid *claim, const struct plan_replica *replica)
{
    if (protection_has_long_stream(replica, room->now_ns))
        return PROTECTED_STREAM;
    if (bid_replaces(claim, replica))
        return PROTECTED_NOT;
    if (!protection_must_keep(replica) || (pool->gpu && replica->state == PLAN_PARKING))
        return PROTECTED_NOT;
    if (!pool->gpu)
        return PROTECTED_HOST_MEMORY;
    if (!protection_can_park(replica->deployment))
        return PROTECTED_UNPARKABLE;
    return has_room_to_park(room, claim, replica) ? PROTECTED_NOT : PROTECTED_NO_ROOM_TO_PARK;
}

/* One that is not stuck is the better explanation, since waiting for it may help. */
static void note_obstacle(const struct bid *claim, const struct plan_replica *replica,
                          enum plan_protection hold)
{
    struct plan_blocker *obstacle = &claim->deployment->obstacle;

    if (preemption_is_needed_by(replica, claim) && replica->state != PLAN_STOPPING)
        return;
    if (!obstacle->hold || !preemption_is_stuck(replica))
        *obstacle = (struct plan_blocker){hold, replica->deployment, preemption_is_stuck(replica)};
}

static struct victim judge(struct capacity *room, const struct capacity_pool *pool,
                                const struct bid *claim, struct plan_replica *replica)
{
    enum plan_protection hold = find_hold(room, pool, claim, replica);
    struct preemption yield =
        hold ? (struct preemption){PREEMPT_NEVER} : preemption_evaluate(replica, claim, !pool->gpu, room->now_ns);

    if (hold)
        note_obstacle(claim, replica, hold);
    room->effort++;
    return (struct victim){replica, yield, preemption_rank(yield, claim)};
}

/* Promises the cheapest of the first `count` holders, one by one, until `need` is free. The stack
 * has space for them all above its top, since none of them is on it yet. */
static void promise_cheapest(struct capacity *room, const struct capacity_pool *pool,
                             const struct bid *claim, struct amount need, size_t count)
{
    struct victim *top = &room->victims[room->victim_count], *end = top;

    for (size_t i = 0; i < count; i++)
        if (!pool->holders[i]->promise)
            *end++ = judge(room, pool, claim, pool->holders[i]);
    while (top < end && !amount_covers(pool->later, need)) {
        struct victim *best = top;
        for (struct victim *other = top + 1; other < end; other++)
            best = other->order < best->order ? other : best;

        /* Losing one replica changes what its deployment may lose next. */
        struct victim victim = judge(room, pool, claim, best->replica);
        if (victim.order > best->order) {
            *best = victim;
            continue;
        }
        if (victim.yield.kind == PREEMPT_NEVER)
            return;
        *best = *top;
        *top++ = victim;
        room->victim_count++;
        bool parks = victim.replica->state == PLAN_PARKING ||
                     (protection_must_keep(victim.replica) && !bid_replaces(claim, victim.replica));
        capacity_set_fate(room, victim.replica, parks ? FATE_LOSES_SEAT : FATE_LOSES_ALL);
    }
}

/* A large victim, found late, can make the small ones before it needless. */
static struct preemption spare_needless(struct capacity *room, const struct capacity_pool *pool, size_t first,
                                   struct amount need)
{
    struct preemption all = {PREEMPT_FREE};

    for (size_t i = room->victim_count; i-- > first;) {
        struct victim *victim = &room->victims[i];
        struct amount without = pool->later;
        amount_add(&without, pool_held(pool, victim->replica), -1);
        if (amount_covers(without, need)) {
            capacity_set_fate(room, victim->replica, FATE_UNDECIDED);
            *victim = room->victims[--room->victim_count];
        } else {
            all = preemption_both(all, victim->yield);
        }
    }
    return all;
}

struct preemption capacity_search(struct capacity *room, const struct capacity_pool *pool, const struct bid *claim,
                         struct amount need, enum capacity_reach reach)
{
    size_t first = room->victim_count;

    if (amount_covers(pool->later, need)) /* Perhaps as what an earlier claim's victims leave over. */
        return amount_covers(pool->now, need)
                   ? (struct preemption){PREEMPT_FREE}
                   : (struct preemption){PREEMPT_BUSY, .delay_ns = pool->clear_ns};
    if (reach != REACH_FREE && amount_covers(pool->unpinned, need))
        promise_cheapest(room, pool, claim, need,
                         reach == REACH_ALL ? pool->holder_count : pool->going_count);
    if (amount_covers(pool->later, need))
        return spare_needless(room, pool, first, need);
    capacity_retract(room, first);
    return (struct preemption){PREEMPT_NEVER};
}

void capacity_retract(struct capacity *room, size_t count)
{
    while (room->victim_count > count)
        capacity_set_fate(room, room->victims[--room->victim_count].replica, FATE_UNDECIDED);
}
