/* Where one more replica should go, and whether by waking a parked one or starting anew. Pure. */
#pragma once

#include "policy/room.h"

#define PLACEMENT_CONTEXT_BYTES MIB(512) /* Nothing can run on a GPU in less. */

struct placement {
    struct yield yield; /* The worst among its GPUs; YIELD_NEVER if there is no way. */
    uint64_t gpu_mask;
    struct plan_replica *parked; /* The one to wake, which may still be parking; or NULL. */
    bool is_squeezed;            /* It has never been measured, and is tried in what is left. */
    enum room_reach reach;       /* That found it. */
};

struct placement_options {
    bool may_start;    /* A new process is an option. */
    bool must_squeeze; /* If it has never been measured: others need whatever it does not. */
    enum room_reach reach;
};

/* Leaves the room's accounts as they were. */
struct placement placement_choose(struct room *room, const struct claim *claim,
                                  struct placement_options options);

struct room_amount placement_need(const struct placement *placement, const struct room_pool *pool,
                                  const struct plan_deployment *deployment);
