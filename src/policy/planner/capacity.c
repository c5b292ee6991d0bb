#include "policy/planner/capacity.h"

#include "base/alloc.h"
#include "policy/planner/cost.h"
#include "policy/planner/hold.h"

#include <math.h>
#include <stdlib.h>

struct room_amount room_need(const struct room_pool *pool, const struct plan_deployment *deployment)
{
    if (!pool->gpu)
        return (struct room_amount){0, (int64_t)deployment->host_bytes};
    return (struct room_amount){pool->gpu->is_exclusive ? PLAN_WHOLE : deployment->needs.share,
                                (int64_t)plan_gpu_bytes(deployment, pool->gpu)};
}

struct room_amount room_held(const struct room_pool *pool, const struct plan_replica *replica)
{
    if (pool->gpu)
        return room_need(pool, replica->deployment);
    if (replica->was_parked) /* It has been killed, which frees memory faster than any use. */
        return (struct room_amount){0};
    return (struct room_amount){0, (int64_t)plan_host_bytes(replica)};
}

static uint64_t seats_of(const struct plan_replica *replica)
{
    return plan_holds_seat(replica) ? replica->gpu_mask : 0;
}

static void open_pool(struct room_pool *pool, const struct plan_gpu *gpu, size_t capacity,
                      int64_t bytes)
{
    struct room_amount all = {PLAN_WHOLE, bytes};
    struct plan_replica **holders = alloc_resize(NULL, capacity * sizeof(void *));
    *pool = (struct room_pool){gpu, all, all, all, holders};
}

static void enrol(struct room_pool *pool, struct plan_replica *replica)
{
    struct room_amount held = room_held(pool, replica);

    pool->holders[pool->holder_count++] = replica;
    if (!plan_is_present(replica)) {
        pool->holders[pool->holder_count - 1] = pool->holders[pool->going_count];
        pool->holders[pool->going_count++] = replica;
    }
    room_add(&pool->now, held, -1);
    room_add(&pool->later, held, -1);
    if (replica->promise == PROMISE_STAYS)
        room_add(&pool->unpinned, held, -1);
    if (pool->gpu && pool->holder_count > 1)
        replica->had_company = pool->holders[0]->had_company = pool->holders[1]->had_company = true;
}

struct room_traffic room_traffic(const struct plan_deployment *deployment, uint64_t now_ns)
{
    const struct demand *demand = &deployment->demand;
    double part = demand_liveliness(demand, now_ns) / fmax(plan_kept(deployment), 1);
    double run_s = demand->run_ns / 1e9, swap_s = units_seconds(cost_swap_ns(deployment));
    double size = (double)yield_weight(deployment, false) / PLAN_WHOLE / deployment->needs.gpus;
    double rate = demand_pace(demand) * part;

    return (struct room_traffic){size * part, demand->waiting * part, rate,
                                 fmin(1, rate * (run_s / demand->slots + swap_s)) *
                                     (run_s + swap_s)};
}

static void count_residents(struct room *room, const struct plan_deployment *deployment)
{
    struct room_traffic traffic = room_traffic(deployment, room->now_ns);

    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link)
        for (uint64_t mask = replica->state == PLAN_STOPPING ? 0 : replica->gpu_mask; mask;)
            room_add_traffic(&room_next_gpu(room, &mask)->residents, traffic, +1);
}

void room_init(struct room *room, struct plan *plan, uint64_t now_ns)
{
    uint64_t swapping_bytes = 0;

    room->plan = plan;
    room->now_ns = now_ns;
    room->silent_mask = plan_silent_mask(plan);
    room->victims = alloc_resize(NULL, plan->replica_count * sizeof *room->victims);
    room->victim_count = room->effort = 0;

    /* One long array for each pool is cheaper than counting, as most of it is never touched. */
    open_pool(&room->host, NULL, plan->replica_count,
              (int64_t)plan->host_budget_bytes - (int64_t)plan->host_overhead_bytes);
    for (unsigned i = 0; i < plan->gpu_count; i++) {
        open_pool(&room->gpus[i], &plan->gpus[i], plan->replica_count,
                  (int64_t)plan_usable_bytes(&plan->gpus[i]));
        if (plan->gpus[i].is_silent)
            room->gpus[i].now.share = room->gpus[i].later.share = 0;
    }

    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link) {
        uint32_t pinned = plan_pinned_count(deployment);
        deployment->assured = deployment->staying = plan_present(deployment);
        deployment->staying_awake = deployment->counts[PLAN_AWAKE];
        if (deployment->needs.gpus && plan_kept(deployment))
            count_residents(room, deployment);
        LIST_EACH (replica, &deployment->replicas, struct plan_replica, link) {
            bool is_for_good = pinned && plan_is_present(replica);
            pinned -= is_for_good;
            replica->promise = is_for_good ? PROMISE_STAYS : PROMISE_NONE;
            replica->is_recalled = false;
            enrol(&room->host, replica);
            for (uint64_t mask = seats_of(replica); mask;)
                enrol(room_next_gpu(room, &mask), replica);
            if (replica->gpu_mask & room->silent_mask && plan_is_present(replica))
                replica->promise = PROMISE_STAYS;
            swapping_bytes += replica->state == PLAN_PARKED ? 0 : plan_image_bytes(replica);
        }
    }
    plan->parking_bytes = room->host.now.bytes + (int64_t)swapping_bytes;
}

void room_fini(struct room *room)
{
    for (unsigned i = 0; i < room->plan->gpu_count; i++)
        free(room->gpus[i].holders);
    free(room->host.holders);
    free(room->victims);
}

void room_promise(struct room *room, struct plan_replica *replica, enum plan_promise promise)
{
    struct plan_deployment *holder = replica->deployment;
    int seats = (promise >= PROMISE_SEAT) - (replica->promise >= PROMISE_SEAT);
    int memory = (promise == PROMISE_ALL) - (replica->promise == PROMISE_ALL);
    int images = (promise == PROMISE_SEAT) - (replica->promise == PROMISE_SEAT);

    if (replica->state == PLAN_AWAKE && hold_must_be_kept(replica)) {
        struct room_amount image = {0, (int64_t)plan_parked_bytes(holder)};
        room_add(&room->host.now, image, -images);
        room_add(&room->host.later, image, -images);
    }
    replica->promise = promise;
    holder->staying -= (uint32_t)(seats * plan_is_present(replica));
    holder->staying_awake -= (uint32_t)(seats * (replica->state == PLAN_AWAKE));
    for (uint64_t mask = seats_of(replica); mask;) {
        struct room_pool *pool = room_next_gpu(room, &mask);
        room_add(&pool->later, room_held(pool, replica), seats);
    }
    if (memory)
        room_add(&room->host.later, room_held(&room->host, replica), memory);
}

int64_t room_spare_host_bytes(const struct room *room)
{
    const struct room_pool *host = &room->host;
    return host->now.bytes < host->later.bytes ? host->now.bytes : host->later.bytes;
}

bool room_may_drop(const struct plan_replica *replica)
{
    return replica->state == PLAN_PARKED && !replica->promise && !hold_must_be_kept(replica);
}

/* ---- Searching ---- */

/* Whether the host has room to park it, if other parked replicas are dropped. */
static bool has_room_to_park(const struct room *room, const struct claim *claim,
                             const struct plan_replica *replica)
{
    const struct room_pool *host = &room->host;
    int64_t bytes = (int64_t)(plan_parked_bytes(replica->deployment) - plan_image_bytes(replica));
    int64_t spare = room_spare_host_bytes(room);

    for (size_t i = 0; i < host->going_count && spare < bytes; i++)
        if (room_may_drop(host->holders[i]) && host->holders[i]->deployment->mark != claim->family)
            spare += room_held(host, host->holders[i]).bytes;
    return spare >= bytes;
}

static enum plan_hold find_hold(const struct room *room, const struct room_pool *pool,
                                const struct claim *claim, const struct plan_replica *replica)
{
    if (hold_has_lasting_stream(replica, room->now_ns))
        return HOLD_STREAM;
    if (claim_replaces(claim, replica))
        return HOLD_NONE;
    if (!hold_must_be_kept(replica) || (pool->gpu && replica->state == PLAN_PARKING))
        return HOLD_NONE;
    if (!pool->gpu)
        return HOLD_HOST_MEMORY;
    if (!hold_can_park(replica->deployment))
        return HOLD_UNPARKABLE;
    return has_room_to_park(room, claim, replica) ? HOLD_NONE : HOLD_NO_IMAGE;
}

/* One that is not stuck is the better explanation, since waiting for it may help. */
static void note_obstacle(const struct claim *claim, const struct plan_replica *replica,
                          enum plan_hold hold)
{
    struct plan_obstacle *obstacle = &claim->deployment->obstacle;

    if (yield_is_family(replica, claim) && replica->state != PLAN_STOPPING)
        return;
    if (!obstacle->hold || !yield_is_stuck(replica))
        *obstacle = (struct plan_obstacle){hold, replica->deployment, yield_is_stuck(replica)};
}

static struct room_victim judge(struct room *room, const struct room_pool *pool,
                                const struct claim *claim, struct plan_replica *replica)
{
    enum plan_hold hold = find_hold(room, pool, claim, replica);
    struct yield yield =
        hold ? (struct yield){YIELD_NEVER} : yield_judge(replica, claim, !pool->gpu, room->now_ns);

    if (hold)
        note_obstacle(claim, replica, hold);
    room->effort++;
    return (struct room_victim){replica, yield, yield_order(yield, claim)};
}

/* Promises the cheapest of the first `count` holders, one by one, until `need` is free. The stack
 * has space for them all above its top, since none of them is on it yet. */
static void promise_cheapest(struct room *room, const struct room_pool *pool,
                             const struct claim *claim, struct room_amount need, size_t count)
{
    struct room_victim *top = &room->victims[room->victim_count], *end = top;

    for (size_t i = 0; i < count; i++)
        if (!pool->holders[i]->promise)
            *end++ = judge(room, pool, claim, pool->holders[i]);
    while (top < end && !room_covers(pool->later, need)) {
        struct room_victim *best = top;
        for (struct room_victim *other = top + 1; other < end; other++)
            best = other->order < best->order ? other : best;

        /* Losing one replica changes what its deployment may lose next. */
        struct room_victim victim = judge(room, pool, claim, best->replica);
        if (victim.order > best->order) {
            *best = victim;
            continue;
        }
        if (victim.yield.kind == YIELD_NEVER)
            return;
        *best = *top;
        *top++ = victim;
        room->victim_count++;
        bool parks = victim.replica->state == PLAN_PARKING ||
                     (hold_must_be_kept(victim.replica) && !claim_replaces(claim, victim.replica));
        room_promise(room, victim.replica, parks ? PROMISE_SEAT : PROMISE_ALL);
    }
}

/* A large victim, found late, can make the small ones before it needless. */
static struct yield spare_needless(struct room *room, const struct room_pool *pool, size_t first,
                                   struct room_amount need)
{
    struct yield all = {YIELD_FREE};

    for (size_t i = room->victim_count; i-- > first;) {
        struct room_victim *victim = &room->victims[i];
        struct room_amount without = pool->later;
        room_add(&without, room_held(pool, victim->replica), -1);
        if (room_covers(without, need)) {
            room_promise(room, victim->replica, PROMISE_NONE);
            *victim = room->victims[--room->victim_count];
        } else {
            all = yield_both(all, victim->yield);
        }
    }
    return all;
}

struct yield room_search(struct room *room, const struct room_pool *pool, const struct claim *claim,
                         struct room_amount need, enum room_reach reach)
{
    size_t first = room->victim_count;

    if (room_covers(pool->later, need)) /* Perhaps as what an earlier claim's victims leave over. */
        return room_covers(pool->now, need)
                   ? (struct yield){YIELD_FREE}
                   : (struct yield){YIELD_BUSY, .delay_ns = pool->clear_ns};
    if (reach != REACH_FREE && room_covers(pool->unpinned, need))
        promise_cheapest(room, pool, claim, need,
                         reach == REACH_ALL ? pool->holder_count : pool->going_count);
    if (room_covers(pool->later, need))
        return spare_needless(room, pool, first, need);
    room_retract(room, first);
    return (struct yield){YIELD_NEVER};
}

void room_retract(struct room *room, size_t count)
{
    while (room->victim_count > count)
        room_promise(room, room->victims[--room->victim_count].replica, PROMISE_NONE);
}
