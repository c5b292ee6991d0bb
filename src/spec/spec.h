/* What to run, as the adapters describe it (python/hotdesk/spec/__init__.py), with the settings
 * applied. It is checked as it is read, since it comes from processes that run users' code.
 *
 * Strings and `json_t`s are borrowed from the messages, which each app keeps for itself. Functions
 * that return `char *` return NULL, or a message for the user that the caller frees. */
#pragma once

#include "policy/planner/grouping.h"
#include "policy/planner/plan.h"
#include "policy/queue/queue.h"
#include "spec/settings.h"

#include <string.h>

enum {
    SPEC_VERSION = 1,
    SPEC_APPS_MAX = 1024,
    SPEC_DEPLOYMENTS_MAX = 256, /* In one app. */
    SPEC_REPLICAS_MAX = 1024,
    SPEC_SLOTS_MAX = 65535,
    SPEC_NAME_BYTES_MAX = 256,
    SPEC_PREFIX_BYTES_MAX = 1024,
};

/* A GET route that the core answers. python/hotdesk/spec/__init__.py says what each kind means. */
struct spec_probe {
    const char *path, *body;
    enum spec_probe_kind { PROBE_ALIVE, PROBE_READY, PROBE_METRICS, PROBE_COUNTS, PROBE_OWN } kind;
};

struct spec_template {
    json_t *json; /* What the rest is borrowed from. */
    const char *framework, *module;
    json_t *code, *env;
    double cpus, gpus; /* Negative if undeclared. */
};

struct spec_lane {
    uint32_t slots;
    json_t *paths;  /* Strings. */
    bool is_exempt; /* From `unfinished_max`. */
};

/* An error that the core answers itself. The body may have {placeholders}. */
struct spec_reply {
    int status;
    const char *content_type, *body;
};

#define SPEC_SECONDS "{seconds}" /* In the body of a `timeout_reply`. */

enum spec_access_log { SPEC_LOG_OFF, SPEC_LOG_TEXT, SPEC_LOG_JSON };

struct spec_deployment {
    json_t *json;
    const char *name;
    char *label;                     /* app/Deployment */
    struct plan_deployment *planned; /* Set by resources_add_to_plan(). */
    struct spec_template template;
    uint32_t threads; /* Set by spec_finish(). */
    struct spec_lane lanes[QUEUE_LANES_MAX];
    unsigned lane_count;
    struct scaling scaling;
    struct grouping grouping;
    bool takes_any_gpu, is_pinned, shares_weights, auto_batches;
    bool keeps_state;            /* See plan_resources. */
    uint64_t gpu_bytes;          /* As declared, or 0. */
    json_t *calls;               /* Names; see spec_find_callee(). */
    const char *affinity_header; /* In lower case. */
    uint32_t affinity_keys;      /* That a replica holds; 0 if requests have no affinity. */
    uint32_t waiting_max, unfinished_max;
    struct spec_reply overload_reply, timeout_reply;
    uint64_t timeout_ns, drain_timeout_ns;
    bool timeout_excludes_replies, timeout_excludes_calls;
    bool cuts_streams; /* The drain timeout binds any leaving replica, not only at shutdown. */
    bool repeatable;
    uint64_t hang_timeout_ns;
    uint64_t max_memory_bytes, max_requests; /* 0 for no limit. */
    uint32_t start_attempts;
    enum spec_access_log access_log;
    double health_period_s;
    uint64_t health_timeout_ns;
    const char *runtime_config; /* See runtime_config.h. It may be NULL. */
};

struct spec_app {
    const char *name;
    uint64_t version; /* Tells its templates from those of its other versions. */
    json_t *messages;
    json_t *request;            /* All that decides what it is, other than its files and flags. */
    json_t *flags;              /* See settings_encode(). */
    const char *folder;         /* That its processes start in, or NULL for ours. */
    struct spec_template guess; /* What to import it with. */
    bool shares_module;         /* Another app comes from the same module. */

    /* The rest is known once it has been imported. */
    const char *route_prefix; /* NULL for no route, and "" for the root. */
    struct spec_deployment *deployments;
    size_t deployment_count;
    struct spec_probe *probes;
    size_t probe_count;
    bool refuses_other_origins;
    json_t *sources;  /* See sources.h. */
    json_t *snapshot; /* Its modules' text, for its later imports. */
    json_t *description;
    const char *fingerprint; /* Equal if the code is. */
};

struct spec {
    const char *host;
    uint16_t port;
    uint64_t keep_alive_ns;
    bool opens_early; /* The port opens, and holds requests, while replicas start. */
    struct spec_reply not_found_reply;
    uint64_t body_bytes_max;
    const char *api_key_file;    /* Or NULL. */
    const char *allowed_origins; /* With commas between them. It may be empty. */
    const char *admin_host;
    int admin_port;      /* Negative unless the user chose it. */
    uint16_t agent_port; /* Or 0. */
    bool logs_json;

    double cores;
    uint64_t memory_bytes; /* 0 unless the user set it. */
    uint64_t max_wait_ns;

    struct spec_app *apps;
    size_t app_count;
    bool is_file; /* It lists all the apps that files are to have put there. */
    json_t *manifest;
};

/* Declares `item`. It is two loops, so `break` leaves only the present app. */
/* NOLINTBEGIN(bugprone-macro-parentheses): a name cannot be parenthesised. */
#define SPEC_EACH_DEPLOYMENT(item, spec)                                                           \
    for (size_t app_ = 0; app_ < (spec)->app_count; app_++)                                        \
        for (struct spec_deployment *item = (spec)->apps[app_].deployments;                        \
             item && item < (spec)->apps[app_].deployments + (spec)->apps[app_].deployment_count;  \
             item++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* In this order, the last two for each app. After an error, spec_fini() is still due. */
char *spec_read_manifest(struct spec *spec, json_t *manifest, const struct settings *settings);
char *spec_read_guess(struct spec_app *app, json_t *template, const struct settings *settings);
char *spec_read_app(struct spec_app *app, json_t *description, const struct settings *settings);

/* Once every app has been read: checks them against each other, and shares out the cores. */
char *spec_finish(struct spec *spec);

void spec_fini(struct spec *spec);

/* Leaves it zeroed, as an app is that has been moved out of its spec. */
void spec_app_fini(struct spec_app *app);

/* Checks that the two can be in one server. */
char *spec_check_conflict(const struct spec_app *earlier, const struct spec_app *app);

static inline bool spec_has_same_route(const struct spec_app *app, const struct spec_app *other)
{
    return app->route_prefix && other->route_prefix
               ? !strcmp(app->route_prefix, other->route_prefix)
               : app->route_prefix == other->route_prefix;
}

/* The deployment that an item of `caller->calls` names. A callee comes after its callers in their
 * app, so calls cannot form a circle. It is NULL only while the spec is being read. */
const struct spec_deployment *spec_find_callee(const struct spec_app *app,
                                               const struct spec_deployment *caller, json_t *name);

/* How many it has when the server starts, in whole processes. */
static inline uint32_t spec_first_replicas(const struct spec_deployment *deployment)
{
    const struct grouping *grouping = &deployment->grouping;
    return grouping_count_replicas(grouping, scaling_first_count(&grouping->scaling));
}

/* The route prefix as people write it. */
static inline const char *spec_route(const struct spec_app *app)
{
    return app->route_prefix && !*app->route_prefix ? "/" : app->route_prefix;
}
