/* The queue of updates to a server's apps. The server's start is the first update.
 *
 * Updates run one at a time, in order. Each takes effect for all of its apps at once, or for none;
 * only new settings for running replicas apply sooner, and are restored if the update fails. An
 * update whose client has left is rolled back, which is the way out of a constructor that never
 * returns. update.h has the steps of one update. */
#pragma once

#include "ingress/ingress.h"

enum { ROLLOUT_UPDATES_MAX = 32 }; /* Running and queued. */

struct update;

/* With an `app_name`, an update removes that app. Otherwise it deploys `manifest`, or the target of
 * the settings if that is NULL. */
struct update_request {
    struct settings settings;
    json_t *manifest;
    const char *app_name;
    bool restarts; /* Replaces even the apps that have not changed. */
    json_t *body;  /* The JSON that the fields above borrow from, or NULL. */
};

enum update_milestone {
    UPDATE_HAS_MANIFEST, /* The target has been read, and nothing is imported yet. */
    UPDATE_HAS_QUEUES,   /* The new apps can hold requests, and their replicas are starting. */
    UPDATE_IS_READY,     /* The replicas are up, and the update is about to commit. */
};

/* Callbacks of whoever asked for an update. All but `on_end` may be NULL. */
struct update_client {
    /* Gets each line that the server logs while the update runs. */
    void (*on_log)(void *context, const char *line);
    /* Returns false, after logging why, to fail the update. */
    bool (*on_milestone)(void *context, enum update_milestone milestone, const struct spec *spec);
    /* Borrows `result`, an object with "apps" and "warnings", or with "error". */
    void (*on_end)(void *context, json_t *result);
    void *context;
};

struct rollout {
    const struct settings *settings; /* The server's own flags and target. */
    struct deployments *deployments;
    struct ingress *ingress;
    char *url;        /* The public port's URL, which the server sets once it is bound. */
    bool is_stopping; /* Set by rollout_stop(). */

    struct list updates; /* The running update, then the queued ones. */
    size_t update_count;
    uv_timer_t progress_timer;
};

/* The rollout's memory must outlive the loop. */
void rollout_init(struct rollout *rollout, const struct settings *settings,
                  struct ingress *ingress);
void rollout_fini(struct rollout *rollout);

/* Queues an update, and takes the request's `body`. Check ROLLOUT_UPDATES_MAX first. */
struct update *rollout_submit(struct rollout *rollout, const struct update_request *request,
                              struct update_client client);

/* Has the update rolled back. Its client gets no more callbacks. */
void rollout_abandon(struct update *update);

/* Advances the running update. Call it before the loop sleeps. */
void rollout_advance(struct rollout *rollout);

/* Cancels every update because the server is stopping. Apps that hold requests may finish them. */
void rollout_stop(struct rollout *rollout);
