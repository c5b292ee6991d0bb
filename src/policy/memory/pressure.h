/* Keeps the replicas that exist inside the host's budget, as they grow. Pure.
 *
 * The planner starts only what fits by its estimates. This does the rest, before each plan, by what
 * replicas hold now. When that nears the budget it lets go of what has no state to lose: replicas
 * that have grown, parked ones, idle ones, unused templates, and any whose deployment has another.
 * If what replicas keep still does not fit, it stops the one whose growth is the cause (culprit.h).
 * That, and the user's `max_memory` and `max_requests`, are the only ways that it stops a replica
 * with state. */
#pragma once

#include "policy/planner/plan.h"

/* Of the budget, this part is kept free for growth between two looks. */
enum { PRESSURE_HEADROOM_PARTS = 20 };

/* Zeroed to begin with. */
struct pressure {
    /* Since when memory has been short: by all that is in use, and by what replicas keep. Or 0. */
    uint64_t short_since_ns, outgrown_since_ns;
    bool has_starved; /* A deployment with no replica has found no room, and still has none. */
};

enum pressure_verb {
    PRESSURE_NONE,
    PRESSURE_STOP,    /* For the replica's own size. The caller notes it as stopping. */
    PRESSURE_RECYCLE, /* Likewise, for a limit of the user's, so a lasting stream may put it off. */
    PRESSURE_EVICT,   /* Likewise, but for the sake of others. */
    PRESSURE_DROP_TEMPLATES,
    PRESSURE_SCAN, /* The next step needs new figures. Ask no more until the next plan. */
};

struct pressure_step {
    enum pressure_verb verb;
    struct plan_replica *replica;
    char *reason; /* In plain words, or NULL for PRESSURE_SCAN. The caller frees it. */
};

/* What the caller knows beyond the plan. */
struct pressure_facts {
    uint64_t others_bytes;    /* All that is in use outside replicas. */
    uint64_t transient_bytes; /* The part that is the core's buffers and files, or an import. */
    uint64_t
        pending_replica_bytes; /* The part that is becoming replicas, and is in their estimates. */
    uint64_t droppable_bytes;  /* Pages of files, in any process, that the kernel can drop. */
    uint64_t scanned_ns;       /* When the last complete survey began. */
    bool has_unused_templates;
};

/* Carry out the step and ask again, until there is none. Then admission_is_open() and the plan's
 * `host_overhead_bytes` are up to date. Linear in the number of replicas. */
struct pressure_step pressure_next(struct pressure *pressure, struct plan *plan,
                                   struct pressure_facts facts, uint64_t now_ns);

/* Sets the plan's `host_overhead_bytes`, as pressure_next() does. Returns the headroom plus all
 * memory outside replicas. */
uint64_t pressure_set_overhead(struct plan *plan, struct pressure_facts facts);

/* How long the caller may go without looking at its replicas' memory. */
uint64_t pressure_poll_interval_ns(const struct plan *plan, uint64_t now_ns);

/* Returns NULL, or a message to free if not even one replica of it fits. */
char *pressure_check_one_fits(const struct plan_deployment *deployment, uint64_t others_bytes);
