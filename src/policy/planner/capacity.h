/* The accounts of one plan: what is free on each GPU and on the host, and who could make way. Pure.
 *
 * A pool is counted twice: as it is now, and as it will be once the replicas that have been
 * promised to claims have left and those claims have come. A replica may come only if it fits in
 * both. A promise changes nothing but these accounts, and can be taken back. */
#pragma once

#include "policy/planner/preemption.h"

struct amount {
    int64_t share, bytes;
};

/* The requests of replicas that are seated or parked on a GPU. An unused one counts for less. */
struct traffic {
    double size;       /* The part of the GPU that the replicas take when awake. */
    double waiting;    /* Requests that wait now. */
    double rate;       /* Requests a second. */
    double blocking_s; /* How long they would keep another deployment's request waiting. */
};

struct capacity_pool {
    const struct plan_gpu *gpu; /* NULL for the host. */
    struct amount now, later;
    struct amount unpinned;   /* All that is not held for good. */
    struct plan_replica **holders; /* Those that are parked or going anyway come first. */
    size_t holder_count, going_count;
    struct traffic residents;
    bool is_awaited;    /* A claim is waiting for room in it, */
    uint64_t empty_ns;  /* and for this long has no use for what is free. */
    uint64_t clear_ns;  /* How long the victims so far will take to leave it. */
    uint64_t booked_ns; /* How long the claims so far will take to have their turns in it. */
};

struct victim {
    struct plan_replica *replica;
    struct preemption yield;
    double order;
};

struct capacity {
    struct plan *plan;
    uint64_t now_ns, silent_mask;
    struct capacity_pool gpus[PLAN_GPUS_MAX], host;

    struct victim *victims; /* A stack, which searches add to. */
    size_t victim_count;
    size_t effort; /* How many holders and GPUs searches have looked at. */
};

/* Whose room a search may count on. */
enum capacity_reach { REACH_FREE, REACH_GOING, REACH_ALL };

/* Also resets the plan's "within one plan" fields. */
void capacity_init(struct capacity *room, struct plan *plan, uint64_t now_ns);
void capacity_fini(struct capacity *room);

/* What a new replica of it takes from the pool, and what this one holds there. */
struct amount pool_need(const struct capacity_pool *pool,
                             const struct plan_deployment *deployment);
struct amount pool_held(const struct capacity_pool *pool, const struct plan_replica *replica);

/* That of one replica. */
struct traffic traffic_of(const struct plan_deployment *deployment, uint64_t now_ns);

static inline void traffic_add(struct traffic *to, struct traffic added, int sign)
{
    *to = (struct traffic){to->size + sign * added.size, to->waiting + sign * added.waiting,
                                to->rate + sign * added.rate,
                                to->blocking_s + sign * added.blocking_s};
}

static inline bool amount_covers(struct amount free, struct amount need)
{
    return free.share >= need.share && (free.bytes >= need.bytes || !need.bytes);
}

static inline void amount_add(struct amount *to, struct amount amount, int sign)
{
    to->share += sign * amount.share;
    to->bytes += sign * amount.bytes;
}

/* Takes the lowest bit out of the mask, and returns its pool. */
static inline struct capacity_pool *capacity_next_gpu(struct capacity *room, uint64_t *mask)
{
    int index = __builtin_ctzll(*mask);
    *mask &= *mask - 1;
    return &room->gpus[index];
}

/* Makes a promise, changes it, or takes it back. Do so before the replica's state changes. The seat
 * of an awake replica that must be kept can be had only by parking it, so FATE_LOSES_SEAT also takes
 * the host memory for that. */
void capacity_set_fate(struct capacity *room, struct plan_replica *replica, enum plan_fate promise);

/* What is free both now and later. */
int64_t capacity_free_host_bytes(const struct capacity *room);

/* Whether it is parked, and may be stopped for its host memory. */
bool capacity_may_drop(const struct plan_replica *replica);

/* Finds the cheapest way to free `need` in the pool, and promises those victims. Returns what their
 * yields come to; or PREEMPT_NEVER, having promised none. */
struct preemption capacity_search(struct capacity *room, const struct capacity_pool *pool, const struct bid *claim,
                         struct amount need, enum capacity_reach reach);

/* Takes back the promises of all but the first `count` victims. */
void capacity_retract(struct capacity *room, size_t count);
