/* Keeps running replicas inside the host memory budget as they grow. Pure.
 *
 * The planner starts only what fits by its estimates. This runs before it, and goes by what
 * replicas hold now. Near the budget it stops, in this order, what has no state to lose: replicas
 * that have grown, parked ones, idle ones, unused templates, and replicas that have a sibling. If
 * memory is still short, it stops the replica whose growth is the cause. Only that,
 * `max_memory` and `max_requests` can stop a replica that has state. */
#pragma once

#include "policy/planner/plan.h"

/* 1/PRESSURE_HEADROOM_PARTS of the budget is kept free, for growth between two readings. */
enum { PRESSURE_HEADROOM_PARTS = 20 };

/* What pressure_next() remembers between calls. Zeroed means no shortage. */
struct pressure {
    /* Since when all memory, and memory that outlasts requests, have been over the limit; or 0. */
    uint64_t short_since_ns, outgrown_since_ns;
    bool has_starved; /* A deployment with no replica has found no room, and still has none. */
};

enum pressure_verb {
    PRESSURE_NONE,
    PRESSURE_STOP,    /* Stop the replica at once, because of its own size. */
    PRESSURE_RECYCLE, /* Replace the replica, at a user's limit. A long stream delays this. */
    PRESSURE_EVICT,   /* Drain and stop the replica, to free memory for others. */
    PRESSURE_DROP_TEMPLATES,
    PRESSURE_SCAN, /* Scan memory for new figures. Ask for no more steps until the next plan. */
};

struct pressure_step {
    enum pressure_verb verb;
    struct plan_replica *replica;
    char *reason; /* Text for the log, or NULL for PRESSURE_SCAN. The caller frees it. */
};

/* What the caller knows beyond the plan. */
struct pressure_facts {
    uint64_t others_bytes;    /* All memory in use outside replicas. */
    uint64_t transient_bytes; /* The part of that in the server's buffers and files, or imports. */
    uint64_t pending_replica_bytes; /* The part in processes that are about to become replicas. */
    uint64_t droppable_bytes;       /* File pages, in any process, that the kernel can drop. */
    uint64_t scanned_ns;            /* When the last complete scan began. */
    bool has_unused_templates;
};

/* Returns the next step. Carry it out and call again, until PRESSURE_NONE. After that
 * admission_is_open() and `host_overhead_bytes` are up to date. Linear in the number of
 * replicas. */
struct pressure_step pressure_next(struct pressure *pressure, struct plan *plan,
                                   struct pressure_facts facts, uint64_t now_ns);

/* Sets `host_overhead_bytes` as pressure_next() does. Returns all memory not free for replicas. */
uint64_t pressure_set_overhead(struct plan *plan, struct pressure_facts facts);

/* Returns the replica that the kernel should kill if memory ran out now, or NULL. Per-request
 * memory counts too. While an app is imported, the import should die before any replica with
 * state. */
struct plan_replica *pressure_find_oom_victim(struct plan *plan, bool is_importing,
                                              uint64_t now_ns);

/* Returns how long the caller may wait before it reads its replicas' memory again. */
uint64_t pressure_poll_interval_ns(const struct plan *plan, uint64_t now_ns);

/* Returns NULL, or a message to free if not even one of the deployment's replicas fits. */
char *pressure_check_one_fits(const struct plan_deployment *deployment, uint64_t others_bytes);
