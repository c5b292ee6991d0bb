/* The steps of one update, which rollout.c queues and drives. It makes one change to each app.
 *
 *   QUEUED ─▶ LOADING ─▶ STARTING ─▶ committed or rolled back
 *      │        ▼  ▲
 *      │      MAKING_ROOM, if even the import does not fit beside the old version
 *      └────▶ REMOVING
 *
 * An update has ended once it has a `result`. Its `step` then stays as it was. */
#pragma once

#include "rollout/change.h"
#include "rollout/load.h"
#include "rollout/rollout.h"

enum update_step {
    UPDATE_QUEUED,
    UPDATE_LOADING,
    UPDATE_MAKING_ROOM,
    UPDATE_STARTING,
    UPDATE_REMOVING
};

struct update {
    struct list link;
    const struct rollout *rollout;
    struct deployments *deployments;
    struct update_request request;
    struct update_client client; /* Zeroed once the update is abandoned. */
    enum update_step step;
    uint64_t began_ns;
    bool has_made_room;
    bool is_error_logged; /* The error that ends the update is in the log already. */

    struct load load;
    struct change *changes;
    size_t change_count;
    json_t *warnings, *result;
};

void update_free(struct update *update);

/* Takes the next step, if that is due. */
void update_advance(struct update *update);

/* Ends the update now, and rolls back what it has not committed. */
void update_cancel(struct update *update, const char *why);

/* Returns the update's change to the app `name`, or NULL. */
struct change *update_find_change(const struct update *update, const char *name);
