/* What an update does to one app. Until it is committed, it can be undone.
 *
 * A version that replaces another is a canary: each of its deployments must start a replica, even
 * one that scales to zero. This file only tells the planner which version is which. The planner
 * takes the room from the old version if there is no other, and gives it back if the canary
 * fails. */
#pragma once

#include "core/apps.h"

enum change_kind { CHANGE_NONE, CHANGE_ADD, CHANGE_REPLACE, CHANGE_RECONFIGURE, CHANGE_REMOVE };

struct change {
    enum change_kind kind;
    char *name;
    struct app *old, *new; /* Either may be NULL. They are the same app if it keeps its replicas. */
    /* The new spec until the change begins; then, for CHANGE_RECONFIGURE, the old one. */
    struct spec_app spec;
    bool is_ready;
};

/* Works out what deploying an imported `spec` changes. Takes `spec`, and empties it. */
struct change change_to(struct deployments *deployments, struct spec_app *spec, bool restarts);
struct change change_remove(struct app *app);
void change_fini(struct change *change);

/* Starts the new version, or applies the new settings. Returns NULL, or an error to free. */
char *change_begin(struct change *change, struct deployments *deployments);

/* Sets `is_ready` if the change can be committed. Returns NULL or an error to free, and sets
 * `*is_logged` if that error is already in the log. */
char *change_advance(struct change *change, bool *is_logged);

/* Lets a ready change's old version serve again, while the update waits for its other apps. */
void change_stand_by(struct change *change);

void change_commit(struct change *change);
void change_undo(struct change *change, const char *error);

/* Returns the word that users see, such as "replaced". */
const char *change_name(enum change_kind kind);
