/* The accounts of one plan: what is free on each GPU and on the host, and who could make way. Pure.
 *
 * A pool is counted twice: as it is now, and as it will be once the replicas that have been
 * promised to claims have left and those claims have come. A replica may come only if it fits in
 * both. A promise changes nothing but these accounts, and can be taken back. */
#pragma once

#include "policy/planner/preemption.h"

struct room_amount {
    int64_t share, bytes;
};

/* The requests of replicas that are seated or parked on a GPU. An unused one counts for less. */
struct room_traffic {
    double size;       /* The part of the GPU that the replicas take when awake. */
    double waiting;    /* Requests that wait now. */
    double rate;       /* Requests a second. */
    double blocking_s; /* How long they would keep another deployment's request waiting. */
};

struct room_pool {
    const struct plan_gpu *gpu; /* NULL for the host. */
    struct room_amount now, later;
    struct room_amount unpinned;   /* All that is not held for good. */
    struct plan_replica **holders; /* Those that are parked or going anyway come first. */
    size_t holder_count, going_count;
    struct room_traffic residents;
    bool is_awaited;    /* A claim is waiting for room in it, */
    uint64_t empty_ns;  /* and for this long has no use for what is free. */
    uint64_t clear_ns;  /* How long the victims so far will take to leave it. */
    uint64_t booked_ns; /* How long the claims so far will take to have their turns in it. */
};

struct room_victim {
    struct plan_replica *replica;
    struct yield yield;
    double order;
};

struct room {
    struct plan *plan;
    uint64_t now_ns, silent_mask;
    struct room_pool gpus[PLAN_GPUS_MAX], host;

    struct room_victim *victims; /* A stack, which searches add to. */
    size_t victim_count;
    size_t effort; /* How many holders and GPUs searches have looked at. */
};

/* Whose room a search may count on. */
enum room_reach { REACH_FREE, REACH_GOING, REACH_ALL };

/* Also resets the plan's "within one plan" fields. */
void room_init(struct room *room, struct plan *plan, uint64_t now_ns);
void room_fini(struct room *room);

/* What a new replica of it takes from the pool, and what this one holds there. */
struct room_amount room_need(const struct room_pool *pool,
                             const struct plan_deployment *deployment);
struct room_amount room_held(const struct room_pool *pool, const struct plan_replica *replica);

/* That of one replica. */
struct room_traffic room_traffic(const struct plan_deployment *deployment, uint64_t now_ns);

static inline void room_add_traffic(struct room_traffic *to, struct room_traffic added, int sign)
{
    *to = (struct room_traffic){to->size + sign * added.size, to->waiting + sign * added.waiting,
                                to->rate + sign * added.rate,
                                to->blocking_s + sign * added.blocking_s};
}

static inline bool room_covers(struct room_amount free, struct room_amount need)
{
    return free.share >= need.share && (free.bytes >= need.bytes || !need.bytes);
}

static inline void room_add(struct room_amount *to, struct room_amount amount, int sign)
{
    to->share += sign * amount.share;
    to->bytes += sign * amount.bytes;
}

/* Takes the lowest bit out of the mask, and returns its pool. */
static inline struct room_pool *room_next_gpu(struct room *room, uint64_t *mask)
{
    int index = __builtin_ctzll(*mask);
    *mask &= *mask - 1;
    return &room->gpus[index];
}

/* Makes a promise, changes it, or takes it back. Do so before the replica's state changes. The seat
 * of an awake replica that must be kept can be had only by parking it, so PROMISE_SEAT also takes
 * the host memory for that. */
void room_promise(struct room *room, struct plan_replica *replica, enum plan_promise promise);

/* What is free both now and later. */
int64_t room_spare_host_bytes(const struct room *room);

/* Whether it is parked, and may be stopped for its host memory. */
bool room_may_drop(const struct plan_replica *replica);

/* Finds the cheapest way to free `need` in the pool, and promises those victims. Returns what their
 * yields come to; or YIELD_NEVER, having promised none. */
struct yield room_search(struct room *room, const struct room_pool *pool, const struct claim *claim,
                         struct room_amount need, enum room_reach reach);

/* Takes back the promises of all but the first `count` victims. */
void room_retract(struct room *room, size_t count);
