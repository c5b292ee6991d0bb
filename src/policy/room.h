/* The accounts of one plan: what is free on each GPU and on the host, and who could make way. Pure.
 *
 * A pool is counted twice: as it is now, and as it will be once the replicas that have been
 * promised to claims have left and those claims have come. A replica may come only if it fits in
 * both. */
#pragma once

#include "policy/yield.h"

struct room_amount {
    int64_t share, bytes;
};

struct room_pool {
    const struct plan_gpu *gpu; /* NULL for the host. */
    struct room_amount now, later;
    struct room_amount unpinned; /* All that is not held for good. */
    struct plan_replica **holders;
    size_t holder_count;
    size_t open_count; /* Holders that are not promised. */
};

struct room_victim {
    struct plan_replica *replica;
    struct yield yield;
};

struct room {
    struct plan *plan;
    uint64_t now_ns;
    struct room_pool gpus[PLAN_GPUS_MAX], host;

    struct room_victim *victims; /* Of the last search. */
    size_t victim_count;
};

/* Also resets the plan's "within one plan" fields. */
void room_init(struct room *room, struct plan *plan, uint64_t now_ns);
void room_fini(struct room *room);

/* What a new replica of it takes from the pool, and what this one holds there. */
struct room_amount room_need(const struct room_pool *pool,
                             const struct plan_deployment *deployment);
struct room_amount room_held(const struct room_pool *pool, const struct plan_replica *replica);

static inline bool room_covers(struct room_amount free, struct room_amount need)
{
    return free.share >= need.share && (free.bytes >= need.bytes || !need.bytes);
}

/* Finds the least painful way to free `need` in the pool, and leaves it in `victims`. Returns the
 * worst of their yields. Changes nothing else. */
struct yield room_search(struct room *room, const struct room_pool *pool, const struct claim *claim,
                         struct room_amount need);

/* Counts on a replica's leaving. Its host memory comes back only if it `stops`. */
void room_promise(struct room *room, struct plan_replica *replica, bool stops);

/* Keeps a replica from every later claim, though it stays. */
void room_keep(struct room *room, struct plan_replica *replica);

/* Takes from what will be free, and if `is_now` from what is free as well. */
void room_take(struct room_pool *pool, struct room_amount amount, bool is_now);
