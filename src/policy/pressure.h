/* Keeps the replicas that exist inside the host's budget, as they grow. Pure.
 *
 * The planner starts only what fits as measured. This does the rest, before each plan:
 *
 * - Until one replica of a deployment has been seen after real work, no one knows what they grow
 *   to. So only as many are admitted to requests as would fit if each grew a great deal.
 * - If what is in use, with a second's more leaking, would pass the budget, it lets go of parked
 *   replicas, then of idle ones and unused templates, then of whichever replica has leaked most,
 *   and last of any, busy or pinned, whose deployment has another.
 * - A constructor often takes far more than it keeps, so only as many run at once as have room.
 * - It replaces a replica that has reached its deployment's `max_memory` or `max_requests`. */
#pragma once

#include "policy/plan.h"

/* Of the budget, this part is kept free for growth between two looks. */
enum { PRESSURE_HEADROOM_PARTS = 20 };

enum pressure_verb {
    PRESSURE_NONE,
    PRESSURE_STOP, /* The caller notes it as stopping. */
    PRESSURE_DROP_TEMPLATES,
};

struct pressure_step {
    enum pressure_verb verb;
    struct plan_replica *replica;
    char *reason; /* In plain words; the caller frees it. */
};

/* What the caller knows of the processes that are not replicas. */
struct pressure_others {
    uint64_t bytes;
    bool has_unused_templates;
};

/* Carry out the step and ask again, until there is none. Then each replica's `is_admitted` and the
 * plan's `host_overhead_bytes` are up to date. Linear in the number of replicas. */
struct pressure_step pressure_next(struct plan *plan, struct pressure_others others,
                                   uint64_t now_ns);

/* For a replica that has just been started. Returns whether its constructor must wait, until
 * pressure_next_to_load() names it. */
bool pressure_delays_load(struct plan_replica *replica);

/* One whose constructor may run now, or NULL. Ask again until there is none. Linear. */
struct plan_replica *pressure_next_to_load(struct plan *plan);

/* What is left once every replica has what it is reckoned to take. */
uint64_t pressure_spare_bytes(const struct plan *plan);

/* How long the caller may go without looking at its replicas' memory. */
uint64_t pressure_patience_ns(const struct plan *plan);

/* If its replicas have grown to where not even one would fit, takes all growth beyond
 * `loaded_bytes` for a leak. Otherwise the planner would never start another. */
void pressure_forget_growth(struct plan_deployment *deployment, uint64_t loaded_bytes,
                            uint64_t others_bytes);

/* Returns NULL, or a message to free if not even one replica of it fits. */
char *pressure_check_one_fits(const struct plan_deployment *deployment, uint64_t others_bytes);
