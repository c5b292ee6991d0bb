#include "policy/room.h"

#include "base/alloc.h"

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

void room_init(struct room *room, struct plan *plan, uint64_t now_ns)
{
    room->plan = plan;
    room->now_ns = now_ns;
    room->victims = alloc_resize(NULL, plan->replica_count * sizeof *room->victims);
    room->victim_count = room->effort = 0;

    /* One long array for each pool is cheaper than counting, as most of it is never touched. */
    open_pool(&room->host, NULL, plan->replica_count,
              (int64_t)plan->host_budget_bytes - (int64_t)plan->host_overhead_bytes);
    for (unsigned i = 0; i < plan->gpu_count; i++) {
        open_pool(&room->gpus[i], &plan->gpus[i], plan->replica_count,
                  (int64_t)plan_usable_bytes(&plan->gpus[i]));
        if (plan->gpus[i].is_silent) /* It may come back, so no one is refused for its sake yet. */
            room->gpus[i].now.share = room->gpus[i].later.share = 0;
    }

    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link) {
        uint32_t pinned = plan_pinned_count(deployment);
        deployment->assured = deployment->staying = plan_present(deployment);
        deployment->staying_awake = deployment->counts[PLAN_AWAKE];
        LIST_EACH (replica, &deployment->replicas, struct plan_replica, link) {
            bool is_for_good = pinned && plan_is_present(replica);
            pinned -= is_for_good;
            replica->promise = is_for_good ? PROMISE_STAYS : PROMISE_NONE;
            replica->is_recalled = false;
            enrol(&room->host, replica);
            for (uint64_t mask = seats_of(replica); mask;)
                enrol(room_next_gpu(room, &mask), replica);
        }
    }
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

/* ---- Searching ---- */

/* Lists those that could yield, above the top of the stack. No replica is in both. */
static size_t judge_holders(struct room *room, const struct room_pool *pool,
                            const struct claim *claim, size_t count)
{
    size_t end = room->victim_count;

    room->effort += count;
    for (size_t i = 0; i < count; i++) {
        struct yield yield = yield_judge(pool->holders[i], claim, !pool->gpu, room->now_ns);
        if (yield.rank != YIELD_NEVER)
            room->victims[end++] = (struct room_victim){pool->holders[i], yield};
    }
    return end;
}

/* Promises the readiest of that list, which ends at `end`, and returns its new end. */
static size_t promise_readiest(struct room *room, const struct room_pool *pool,
                               const struct claim *claim, size_t end)
{
    struct room_victim *top = &room->victims[room->victim_count], *best = top;

    for (struct room_victim *other = top + 1; other < room->victims + end; other++)
        if (yield_is_better(other->yield, best->yield))
            best = other;
    struct room_victim victim = *best;
    *best = *top;
    *top = victim;
    room->victim_count++;
    room_promise(room, victim.replica,
                 !pool->gpu || victim.replica->state == PLAN_STOPPING ? PROMISE_ALL : PROMISE_SEAT);

    /* Losing one replica changes what its deployment may lose next. */
    const struct plan_deployment *holder = victim.replica->deployment;
    for (size_t i = end; holder->staying && i-- > room->victim_count;) {
        struct room_victim *other = &room->victims[i];
        if (other->replica->deployment != holder)
            continue;
        other->yield = yield_judge(other->replica, claim, !pool->gpu, room->now_ns);
        if (other->yield.rank == YIELD_NEVER)
            *other = room->victims[--end];
    }
    return end;
}

/* A large victim, found late, can make the small ones before it needless. */
static struct yield spare_needless(struct room *room, const struct room_pool *pool, size_t first,
                                   struct room_amount need)
{
    struct yield worst = {.rank = YIELD_FREE};

    for (size_t i = room->victim_count; i-- > first;) {
        struct room_victim *victim = &room->victims[i];
        struct room_amount without = pool->later;
        room_add(&without, room_held(pool, victim->replica), -1);
        if (room_covers(without, need)) {
            room_promise(room, victim->replica, PROMISE_NONE);
            *victim = room->victims[--room->victim_count];
        } else {
            worst = yield_both(worst, victim->yield);
        }
    }
    return worst;
}

static struct yield find_victims(struct room *room, const struct room_pool *pool,
                                 const struct claim *claim, struct room_amount need, size_t count)
{
    size_t first = room->victim_count, end = judge_holders(room, pool, claim, count);

    while (!room_covers(pool->later, need) && room->victim_count < end)
        end = promise_readiest(room, pool, claim, end);
    if (room_covers(pool->later, need))
        return spare_needless(room, pool, first, need);
    room_retract(room, first);
    return (struct yield){.rank = YIELD_NEVER};
}

struct yield room_search(struct room *room, const struct room_pool *pool, const struct claim *claim,
                         struct room_amount need, enum room_reach reach)
{
    if (room_covers(pool->later, need)) /* Perhaps as what an earlier claim's victims leave over. */
        return (struct yield){.rank = room_covers(pool->now, need) ? YIELD_FREE : YIELD_DRAINING};
    if (!room_covers(pool->unpinned, need))
        return (struct yield){.rank = YIELD_NEVER};
    return find_victims(room, pool, claim, need, room_within_reach(pool, reach));
}

void room_retract(struct room *room, size_t count)
{
    while (room->victim_count > count)
        room_promise(room, room->victims[--room->victim_count].replica, PROMISE_NONE);
}
