#include "policy/room.h"

#include "base/alloc.h"

#include <stdlib.h>

static void add(struct room_amount *to, struct room_amount amount, int sign)
{
    to->share += sign * amount.share;
    to->bytes += sign * amount.bytes;
}

struct room_amount room_need(const struct room_pool *pool, const struct plan_deployment *deployment)
{
    if (!pool->gpu)
        return (struct room_amount){0, (int64_t)deployment->host_bytes};
    return (struct room_amount){pool->gpu->is_exclusive ? PLAN_WHOLE : deployment->needs.share,
                                (int64_t)plan_gpu_bytes(deployment, pool->gpu)};
}

struct room_amount room_held(const struct room_pool *pool, const struct plan_replica *replica)
{
    const struct plan_deployment *deployment = replica->deployment;

    if (pool->gpu)
        return room_need(pool, deployment);
    if (replica->was_parked) /* It has been killed, which frees memory faster than any use. */
        return (struct room_amount){0};
    uint64_t bytes = units_max(replica->host_bytes, deployment->host_bytes);
    if (replica->state >= PLAN_PARKING && replica->state <= PLAN_WAKING)
        bytes += deployment->gpu_bytes * deployment->needs.gpus;
    return (struct room_amount){0, (int64_t)bytes};
}

static uint64_t seats_of(const struct plan_replica *replica)
{
    return plan_holds_seat(replica) ? replica->gpu_mask : 0;
}

/* Takes the lowest bit out of the mask, and returns its pool. */
static struct room_pool *next_pool(struct room *room, uint64_t *mask)
{
    int index = __builtin_ctzll(*mask);
    *mask &= *mask - 1;
    return &room->gpus[index];
}

static void open_pool(struct room_pool *pool, const struct plan_gpu *gpu, int64_t bytes)
{
    struct room_amount all = {PLAN_WHOLE, bytes};
    struct plan_replica **holders = alloc_resize(NULL, pool->holder_count * sizeof(void *));
    *pool = (struct room_pool){gpu, all, all, all, holders};
}

static void enrol(struct room_pool *pool, struct plan_replica *replica, bool is_for_good)
{
    struct room_amount held = room_held(pool, replica);

    pool->holders[pool->holder_count++] = replica;
    pool->open_count++;
    room_take(pool, held, true);
    if (is_for_good)
        add(&pool->unpinned, held, -1);
    if (pool->gpu && pool->holder_count > 1)
        replica->had_company = pool->holders[0]->had_company = true;
}

void room_init(struct room *room, struct plan *plan, uint64_t now_ns)
{
    *room = (struct room){.plan = plan, .now_ns = now_ns, .host.holder_count = plan->replica_count};
    room->victims = alloc_resize(NULL, plan->replica_count * sizeof *room->victims);
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        LIST_EACH (replica, &deployment->replicas, struct plan_replica, link)
            for (uint64_t mask = seats_of(replica); mask;)
                next_pool(room, &mask)->holder_count++;

    open_pool(&room->host, NULL,
              (int64_t)plan->host_budget_bytes - (int64_t)plan->host_overhead_bytes);
    for (unsigned i = 0; i < plan->gpu_count; i++)
        open_pool(&room->gpus[i], &plan->gpus[i], (int64_t)plan_usable_bytes(&plan->gpus[i]));

    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link) {
        uint32_t pinned = deployment->needs.is_pinned ? deployment->needs.scaling.min_replicas : 0;
        deployment->assured = plan_present(deployment);
        deployment->assured_awake = deployment->counts[PLAN_AWAKE];
        deployment->needed_by = NULL;
        LIST_EACH (replica, &deployment->replicas, struct plan_replica, link) {
            bool is_for_good = pinned && replica->state <= PLAN_AWAKE;
            pinned -= is_for_good;
            replica->is_promised = false;
            enrol(&room->host, replica, is_for_good);
            for (uint64_t mask = seats_of(replica); mask;)
                enrol(next_pool(room, &mask), replica, is_for_good);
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

void room_take(struct room_pool *pool, struct room_amount amount, bool is_now)
{
    add(&pool->later, amount, -1);
    if (is_now)
        add(&pool->now, amount, -1);
}

void room_keep(struct room *room, struct plan_replica *replica)
{
    replica->is_promised = true;
    room->host.open_count -= room->host.open_count > 0;
    for (uint64_t mask = seats_of(replica); mask;) {
        struct room_pool *pool = next_pool(room, &mask);
        pool->open_count -= pool->open_count > 0;
    }
}

static bool is_present(const struct plan_replica *replica)
{
    return replica->state <= PLAN_AWAKE || replica->state == PLAN_WAKING;
}

static void count_as_assured(struct plan_replica *replica, int sign)
{
    replica->deployment->assured += (uint32_t)(sign * is_present(replica));
    replica->deployment->assured_awake += (uint32_t)(sign * (replica->state == PLAN_AWAKE));
}

void room_promise(struct room *room, struct plan_replica *replica, bool stops)
{
    room_keep(room, replica);
    count_as_assured(replica, -1);
    for (uint64_t mask = seats_of(replica); mask;) {
        struct room_pool *pool = next_pool(room, &mask);
        add(&pool->later, room_held(pool, replica), +1);
    }
    if (stops)
        add(&room->host.later, room_held(&room->host, replica), +1);
    if (replica->state == PLAN_PARKED)
        add(&room->host.now, room_held(&room->host, replica), +1);
}

/* ---- Searching ---- */

static struct room_victim find_readiest(struct room *room, const struct room_pool *pool,
                                        const struct claim *claim)
{
    struct room_victim best = {.yield.rank = YIELD_NEVER};

    for (size_t i = 0; i < pool->holder_count; i++) {
        struct yield yield = yield_judge(pool->holders[i], claim, !pool->gpu, room->now_ns);
        if (yield_is_better(yield, best.yield))
            best = (struct room_victim){pool->holders[i], yield};
    }
    return best;
}

/* While a search lasts its victims count as gone, since each changes what the next may lose. */
static void suppose_gone(struct plan_replica *replica, bool is_gone)
{
    replica->is_promised = is_gone;
    count_as_assured(replica, is_gone ? -1 : +1);
}

/* A large victim, found late, can make the small ones before it needless. */
static struct yield spare_needless(struct room *room, const struct room_pool *pool,
                                   struct room_amount free, struct room_amount need)
{
    struct yield worst = {.rank = YIELD_FREE};
    uint64_t delay_ns = 0;

    for (size_t i = room->victim_count; i-- > 0;) {
        struct room_victim *victim = &room->victims[i];
        struct room_amount without = free;
        add(&without, room_held(pool, victim->replica), -1);
        if (room_covers(without, need)) {
            free = without;
            *victim = room->victims[--room->victim_count];
            continue;
        }
        delay_ns = units_max(delay_ns, victim->yield.delay_ns);
        if (yield_is_better(worst, victim->yield))
            worst = victim->yield;
    }
    worst.delay_ns = delay_ns;
    return worst;
}

struct yield room_search(struct room *room, const struct room_pool *pool, const struct claim *claim,
                         struct room_amount need)
{
    struct room_amount free = pool->later;

    room->victim_count = 0;
    if (room_covers(free, need)) /* Perhaps as what an earlier claim's victims leave over. */
        return (struct yield){.rank = room_covers(pool->now, need) ? YIELD_FREE : YIELD_DRAINING};
    if (!pool->open_count || !room_covers(pool->unpinned, need))
        return (struct yield){.rank = YIELD_NEVER};

    while (!room_covers(free, need)) {
        struct room_victim victim = find_readiest(room, pool, claim);
        if (!victim.replica)
            break;
        room->victims[room->victim_count++] = victim;
        suppose_gone(victim.replica, true);
        add(&free, room_held(pool, victim.replica), +1);
    }
    for (size_t i = 0; i < room->victim_count; i++)
        suppose_gone(room->victims[i].replica, false);
    if (room_covers(free, need))
        return spare_needless(room, pool, free, need);
    room->victim_count = 0;
    return (struct yield){.rank = YIELD_NEVER};
}
