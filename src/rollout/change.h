/* What an update does to one app. Until it is committed, it can be undone.
 *
 * A version that replaces another is on trial: each of its deployments must bring up a replica,
 * even one that is set to have none while idle. The planner takes the room from the old version if
 * there is no other, and gives it back if the trial fails. */
#pragma once

#include "core/apps.h"

enum change_kind { CHANGE_NONE, CHANGE_ADD, CHANGE_REPLACE, CHANGE_RECONFIGURE, CHANGE_REMOVE };

struct change {
    enum change_kind kind;
    char *name;
    struct app *old, *new; /* Either may be NULL. `new` is `old` for CHANGE_NONE and _RETUNE. */
    /* The new spec until it begins; after that, for CHANGE_RECONFIGURE, the old one. */
    struct spec_app spec;
    bool has_begun, is_ready;
};

/* Takes `spec`, which has been imported, and leaves it empty. */
struct change change_to(struct deployments *deployments, struct spec_app *spec, bool restarts);
struct change change_remove(struct app *app);
void change_fini(struct change *change);

/* Those that return `char *` return NULL, or a message for the user that the caller frees. */
char *change_begin(struct change *change, struct deployments *deployments);

/* Sets `is_ready` to whether it can be committed. `is_logged` is set with a message that is. */
char *change_advance(struct change *change, bool *is_logged);

/* While others are not ready: if this one is, lets its old version take a turn meanwhile. */
void change_stand_by(struct change *change);

void change_commit(struct change *change);
void change_undo(struct change *change, const char *error);

/* Such as "replaced". */
const char *change_name(enum change_kind kind);
