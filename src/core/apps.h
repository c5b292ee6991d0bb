/* The apps of a running server. One name may have several versions while it is being updated:
 *
 *   PENDING ─▶ ACTIVE ─▶ DRAINING ─▶ freed, once it has no request and no replica
 *      └────────────────────▲
 *
 * A name has at most one pending and one active version. A draining version gets no new request
 * from outside, and finishes those that it has. Its deployments close callers first, so that no
 * call finds its callee gone. The deployments of a stopping server close in the same order. */
#pragma once

#include "core/deployment.h"

enum app_state { APP_PENDING, APP_ACTIVE, APP_DRAINING };

struct app {
    struct list link;
    struct deployments *deployments;
    struct spec_app spec;
    enum app_state state;
    bool is_from_file;     /* Deploying a config file that omits the app removes it. */
    bool is_updating;      /* An update is about to change or replace the app. */
    bool is_reconfiguring; /* An in-place update; it fails if a replica rejects the config. */
    bool has_deadline;     /* The app is draining, and requests get only their drain timeout. */
    char *update_error;    /* Why its last update failed, or NULL. */
};

/* Loop over all apps, or an app's deployments. `break` does not end APP_EACH_DEPLOYMENT. */
#define APPS_EACH(item, deployments) LIST_EACH (item, &(deployments)->apps, struct app, link)
/* NOLINTBEGIN(bugprone-macro-parentheses): a name cannot be parenthesised. */
#define APP_EACH_DEPLOYMENT(item, app)                                                             \
    for (size_t at_ = 0; at_ < (app)->spec.deployment_count; at_++)                                \
        for (struct deployment *item = app_deployment(app, at_); item; item = NULL)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Creates a pending app, and moves `spec` into it. Returns NULL and sets errno on failure. */
struct app *app_new(struct deployments *deployments, struct spec_app *spec);

/* Kills the app's replicas, and frees it. It must have no requests. */
void app_free(struct app *app);

static inline struct deployment *app_deployment(const struct app *app, size_t index)
{
    return app->spec.deployments[index].planned->owner;
}

static inline struct app *app_of(const struct deployment *deployment)
{
    return CONTAINER_OF(deployment->app, struct app, spec);
}

/* Linear searches by name; NULL if not found. An empty `name` means the app's first deployment. */
struct deployment *app_find_deployment(const struct app *app, struct bytes name);
struct app *apps_find(const struct deployments *deployments, const char *name,
                      enum app_state state);

/* Returns the version that status shows for a name: the active one, else pending, else draining. */
struct app *apps_find_primary(const struct deployments *deployments, const char *name);

static inline bool deployment_is_primary(const struct deployment *deployment)
{
    return app_of(deployment)->state == APP_ACTIVE ||
           app_of(deployment) == apps_find_primary(deployment->deployments, deployment->app->name);
}

/* Returns the deployment that a call reaches. A call within an app stays in the caller's version.
 * `caller` may be NULL. */
struct deployment *apps_find_callee(const struct deployments *deployments, struct bytes app_name,
                                    struct bytes name, const struct deployment *caller);

/* Calls plan_on_rollout() for each deployment. If any returns true, replans and returns true. */
bool app_on_rollout(const struct app *app, enum plan_rollout event);

void app_activate(struct app *app);

/* Makes the app DRAINING. Its successor, if there is one, must already be active. */
void app_retire(struct app *app, bool has_deadline);

/* Retires the app with a deadline, which also applies to its earlier versions that still drain. */
void app_remove(struct app *app);

/* Gives a running app a spec that differs only in what needs no restart (see difference.h), and
 * leaves the one that it had in `spec`. Replicas beyond a new maximum stay until app_trim(). */
void app_reconfigure(struct app *app, struct spec_app *spec);
void app_trim(struct app *app);

/* Closes and frees draining apps. Call it before the loop sleeps. */
void apps_advance(struct deployments *deployments);

/* Drains and closes all apps as the server stops. Pass `may_close` once no more requests can
 * arrive. Returns whether every deployment is closed and has no replica. */
bool apps_wind_down(struct deployments *deployments, bool may_close);
