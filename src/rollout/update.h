/* Changes to the set of apps. The server's start is the first.
 *
 *   QUEUED ─▶ LOADING ─▶ STARTING ─▶ committed or undone
 *      │        ▼  ▲
 *      │      VACATING, if even the import has no room beside the old version
 *      └────▶ REMOVING
 *
 * Updates run one at a time, in order. Each takes effect for all of its apps at once, or for none;
 * only new settings for replicas that stay apply sooner, and are put back if it fails.
 * One whose client has left is undone, which is the way out of a constructor that never returns. */
#pragma once

#include "rollout/change.h"
#include "rollout/load.h"

enum { UPDATES_MAX = 32 }; /* Running and queued. */

struct server;
struct update;

/* What to do. With an `app_name` it removes that app. Otherwise it deploys `manifest`, or if that is
 * NULL, the target of the settings. */
struct update_request {
    struct settings settings;
    json_t *manifest;
    const char *app_name;
    bool restarts;  /* Even apps that have not changed. */
    json_t *holder; /* What the above borrow from, or NULL. */
};

struct update_client {
    /* A line of the server's log, while the update runs. May be NULL. */
    void (*on_note)(void *context, const char *line);
    /* Once. `result` is borrowed: an object with "apps" and "warnings", or with "error". */
    void (*on_end)(void *context, const struct update *update, json_t *result);
    void *context;
};

enum update_step {
    UPDATE_QUEUED,
    UPDATE_LOADING,
    UPDATE_VACATING,
    UPDATE_STARTING,
    UPDATE_REMOVING
};

struct update {
    struct list link;
    struct server *server;
    struct update_request order;
    struct update_client client;
    enum update_step step;
    bool is_abandoned, has_vacated;

    struct load load;
    struct change *changes;
    size_t change_count;
    json_t *warnings;

    uint64_t began_ns;
    bool is_logged; /* The error that it ends with. */
};

struct updates {
    struct list all;
    size_t count;
    uv_timer_t timer; /* For telling of progress. */
};

/* Its memory must outlive the loop. */
void updates_init(struct updates *updates, uv_loop_t *loop);
void updates_fini(struct updates *updates);

/* Takes the order's holder. There must be fewer than UPDATES_MAX. */
struct update *update_submit(struct server *server, const struct update_request *order,
                             struct update_client client);

/* Its client is told nothing more. */
void update_abandon(struct update *update);

/* Call it before the loop sleeps. */
void updates_advance(struct updates *updates);

/* Ends them all, as the server stops. An app that already holds requests is left to finish them. */
void updates_cancel(struct updates *updates);
