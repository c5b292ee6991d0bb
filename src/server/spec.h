/* What to run, as the adapters describe it (python/hotdesk/worker/spec.py), with the settings
 * applied. It is checked as it is read, since it comes from processes that run users' code.
 *
 * Strings and `json_t`s are borrowed from the messages, which the spec keeps. Functions that return
 * `char *` return NULL, or a message for the user that the caller frees. */
#pragma once

#include "policy/planner.h"
#include "policy/queue.h"
#include "server/settings.h"

enum {
    SPEC_VERSION = 1,
    SPEC_APPS_MAX = 1024,
    SPEC_DEPLOYMENTS_MAX = 256, /* In one app. */
    SPEC_REPLICAS_MAX = 1024,
    SPEC_SLOTS_MAX = 65535,
    SPEC_NAME_BYTES_MAX = 256,
    SPEC_PREFIX_BYTES_MAX = 1024,
};

struct spec_template {
    const char *framework;
    json_t *code, *env;
    double cpus, gpus; /* Negative if undeclared. */
};

struct spec_lane {
    uint32_t slots;
    json_t *paths; /* Strings. */
};

enum spec_access_log { SPEC_LOG_OFF, SPEC_LOG_TEXT, SPEC_LOG_JSON };

struct spec_deployment {
    const char *name;
    struct spec_template template;
    uint32_t threads; /* Set by spec_finish(). */
    struct spec_lane lanes[QUEUE_LANES_MAX];
    unsigned lane_count;
    struct plan_scaling scaling;
    uint32_t waiting_max;
    uint64_t timeout_ns, drain_timeout_ns;
    bool repeatable;
    uint32_t start_attempts;
    double health_period_s;
    uint64_t health_timeout_ns;
    enum spec_access_log access_log;
};

struct spec_app {
    const char *name;
    struct spec_template guess; /* What to import it with. */

    /* The rest is known once it has been imported. */
    const char *route_prefix; /* NULL for no route, and "" for the root. */
    struct spec_deployment *deployments;
    size_t deployment_count;
    json_t *probes; /* Objects with the strings "path" and "body". */
};

struct spec {
    const char *host;
    uint16_t port;
    uint64_t keep_alive_ns;
    bool opens_early;
    struct spec_app *apps;
    size_t app_count;
    json_t *messages;
};

/* Declares `item`. It is two loops, so `break` leaves only the present app. */
/* NOLINTBEGIN(bugprone-macro-parentheses): a name cannot be parenthesised. */
#define SPEC_EACH_DEPLOYMENT(item, spec)                                                           \
    for (struct spec_app *app_ = (spec)->apps; app_ < (spec)->apps + (spec)->app_count; app_++)    \
        for (struct spec_deployment *item = app_->deployments;                                     \
             item < app_->deployments + app_->deployment_count; item++)
/* NOLINTEND(bugprone-macro-parentheses) */

char *spec_read_outline(struct spec *spec, json_t *outline, const struct settings *settings);
char *spec_read_guess(struct spec *spec, struct spec_app *app, json_t *template);
char *spec_read_app(struct spec *spec, struct spec_app *app, json_t *description,
                    const struct settings *settings);

/* Once every app has been read: checks them against each other, and shares out the cores. */
char *spec_finish(struct spec *spec, double cores);

void spec_fini(struct spec *spec);

/* The route prefix as people write it. */
static inline const char *spec_route(const struct spec_app *app)
{
    return app->route_prefix && !*app->route_prefix ? "/" : app->route_prefix;
}
