#include "spec/spec.h"

#include "base/alloc.h"
#include "http/h1/listener.h"
#include "machine/cores.h"
#include "policy/planner/threads.h"
#include "policy/queue/affinity.h"

#include <limits.h>
#include <math.h>
#include <regex.h>
#include <stdlib.h>

enum { AUTO_BATCH_SLOTS_MIN = 32, PROBES_MAX = 64, ORIGINS_BYTES_MAX = 64 << 10 };

#define LONG_S 1e12
#define HUGE_BYTES 0x1p62
#define BODY_BYTES_MAX_DEFAULT GIB(1)

/* Reads fields from an object, and remembers the first that is wrong. */
struct fields {
    json_t *object;
    const char *owner;
    char **error;
};

static void complain(struct fields from, const char *key, char *requirement)
{
    if (!*from.error)
        *from.error = alloc_format("%s: %s must be %s", from.owner, key, requirement);
    free(requirement);
}

static struct fields inside(struct fields from, json_t *object)
{
    from.object = object;
    return from;
}

static double number_or(struct fields from, const char *key, double low, double high,
                        double if_null)
{
    json_t *value = json_object_get(from.object, key);
    double number = json_number_value(value);

    if (json_is_null(value))
        return if_null;
    if (json_is_number(value) && number >= low && number <= high)
        return number;
    complain(from, key, alloc_format("a number from %g to %g", low, high));
    return low;
}

static double number(struct fields from, const char *key, double low, double high)
{
    return number_or(from, key, low, high, low);
}

static const char *text(struct fields from, const char *key, size_t bytes_max)
{
    const char *value = json_string_value(json_object_get(from.object, key));
    bool is_fit = value && *value && strlen(value) <= bytes_max;

    for (const char *c = value; is_fit && *c; c++)
        is_fit = (unsigned char)*c >= ' ' && *c != 0x7f;
    if (is_fit)
        return value;
    complain(from, key, alloc_format("one line of text, of 1 to %zu bytes", bytes_max));
    return "";
}

static const char *text_or_null(struct fields from, const char *key, size_t bytes_max)
{
    return json_is_null(json_object_get(from.object, key)) ? NULL : text(from, key, bytes_max);
}

static json_t *list(struct fields from, const char *key, size_t low, size_t high)
{
    json_t *value = json_object_get(from.object, key);

    if (json_is_array(value) && json_array_size(value) >= low && json_array_size(value) <= high)
        return value;
    complain(from, key, alloc_format("a list of %zu to %zu", low, high));
    return NULL;
}

static bool flag(struct fields from, const char *key)
{
    return json_is_true(json_object_get(from.object, key));
}

static void read_template(struct fields from, struct spec_template *template,
                          const struct settings *settings)
{
    const char *name;
    json_t *value;

    *template = (struct spec_template){
        .json = from.object,
        .framework = text(from, "framework", SPEC_NAME_BYTES_MAX),
        .module = text(from, "module", SIZE_MAX),
        .code = json_object_get(from.object, "code"),
        .env = json_object_get(from.object, "env"),
        .cpus = number_or(from, "cpus", 0, 1e6, THREADS_UNDECLARED),
        .gpus = number_or(from, "gpus", 0, 1e6, -1),
    };
    template->cpus = setting_or(settings->num_cpus, template->cpus);
    if (template->gpus != 0)
        template->gpus = settings->no_gpu ? 0 : setting_or(settings->num_gpus, template->gpus);
    if (template->gpus > 1 && template->gpus != floor(template->gpus))
        complain(from, "num_gpus", alloc_string("a part of one GPU, or a whole number of them"));
    if (!json_is_object(template->code) || !json_is_object(template->env))
        complain(from, "code and env", alloc_string("objects"));
    json_object_foreach (template->env, name, value)
        if (!*name || strchr(name, '=') || !json_is_string(value))
            complain(from, "an environment variable", alloc_string("text, with no = in its name"));
}

static void read_lanes(struct fields from, struct spec_deployment *deployment,
                       const struct settings *settings)
{
    json_t *lanes = list(from, "lanes", 1, QUEUE_LANES_MAX), *lane, *path;
    size_t index, path_index;

    json_array_foreach (lanes, index, lane) {
        double slots = number(inside(from, lane), "slots", 1, SPEC_SLOTS_MAX);
        json_t *paths = list(inside(from, lane), "paths", 0, 4096);

        if (deployment->auto_batches && flag(inside(from, lane), "takes_turns"))
            slots = fmax(slots, AUTO_BATCH_SLOTS_MIN);
        /* A lane with paths of its own has a limit that the framework's code relies on. */
        if (!json_array_size(paths))
            slots = setting_or(settings->max_ongoing_requests, slots);
        json_array_foreach (paths, path_index, path)
            if (!json_is_string(path))
                complain(from, "a lane's path", alloc_string("text"));
        deployment->lanes[deployment->lane_count++] =
            (struct spec_lane){(uint32_t)slots, paths, flag(inside(from, lane), "is_exempt")};
    }
}

/* Returns whether the count is fixed. */
static bool read_scaling(struct fields from, struct scaling *scaling,
                         const struct settings *settings)
{
    double cap = setting_or(settings->max_replicas, SPEC_REPLICAS_MAX);
    double low = number(from, "min_replicas", 0, SPEC_REPLICAS_MAX);
    double high = number(from, "max_replicas", low, 1e9);
    double initial = number(from, "initial_replicas", 0, SPEC_REPLICAS_MAX);
    double down_s = number_or(from, "downscale_delay_s", 0, LONG_S, -1);
    double zero_s = number_or(from, "downscale_to_zero_delay_s", 0, LONG_S, down_s);
    const char *aggregation = text(from, "aggregation", 8);
    bool is_fixed = settings->replicas >= 0 || (low == high && !flag(from, "raisable"));

    if (!is_fixed)
        high = setting_or(settings->max_replicas, high);
    *scaling = (struct scaling){
        .min_replicas = (uint32_t)fmin(cap, setting_or(settings->replicas, low)),
        .max_replicas = (uint32_t)fmin(cap, setting_or(settings->replicas, high)),
        .initial_replicas = (uint32_t)fmin(cap, setting_or(settings->replicas, initial)),
        .target = number(from, "target_ongoing_requests", 1e-3, 1e9),
        .up_delay_ns = units_ns(number(from, "upscale_delay_s", 0, LONG_S)),
        .down_delay_ns = down_s < 0 ? SCALING_DOWN_DELAY_NS : units_ns(down_s),
        .zero_delay_ns = zero_s < 0 ? SCALING_DOWN_DELAY_NS : units_ns(zero_s),
        .parked_ns = zero_s < 0 ? SCALING_PARKED_NS : units_ns(fmax(down_s, zero_s)),
        .look_back_ns = units_ns(number(from, "look_back_period_s", 0, LONG_S)),
        .aggregation = !strcmp(aggregation, "max")   ? SCALING_MAX
                       : !strcmp(aggregation, "min") ? SCALING_MIN
                                                     : SCALING_MEAN,
        .up_factor = number(from, "upscaling_factor", 1e-6, 1e6),
        .down_factor = number(from, "downscaling_factor", 1e-6, 1e6),
    };
    return is_fixed;
}

static void read_replica_limits(struct fields from, struct spec_deployment *deployment,
                                const struct settings *settings)
{
    double bytes = number(from, "max_memory_bytes", 0, HUGE_BYTES);
    double requests = number(from, "max_requests", 0, 1e15);
    double hang_s = number(from, "hang_timeout_s", 0, LONG_S);

    deployment->max_memory_bytes = (uint64_t)setting_or(settings->max_memory_bytes, bytes);
    deployment->max_requests = (uint64_t)setting_or(settings->max_requests, requests);
    deployment->hang_timeout_ns = units_ns(setting_or(settings->hang_timeout_s, hang_s));
}

static struct spec_reply read_reply(struct fields from, const char *key, int status,
                                    const char *body)
{
    from = inside(from, json_object_get(from.object, key));
    if (!json_is_object(from.object))
        return (struct spec_reply){status, "text/plain; charset=utf-8", body};
    return (struct spec_reply){.status = (int)number(from, "status", 400, 599),
                               .content_type = text(from, "content_type", SPEC_NAME_BYTES_MAX),
                               .body = text(from, "body", SPEC_PREFIX_BYTES_MAX)};
}

static void read_refusals(struct fields from, struct spec_deployment *deployment)
{
    double most = number_or(from, "max_unfinished_requests", 1, 1e18, QUEUE_UNLIMITED);

    deployment->unfinished_max = (uint32_t)fmin(most, QUEUE_UNLIMITED);
    deployment->overload_reply = read_reply(from, "overload_reply", 503, "Service Unavailable");
    deployment->timeout_reply = read_reply(from, "timeout_reply", 408, "Request Timeout");
    deployment->timeout_excludes_replies = flag(from, "timeout_excludes_replies");
}

static void read_grouping(struct fields from, struct spec_deployment *deployment,
                          const struct settings *settings)
{
    double wanted = number(from, "replicas_per_process", 1, GROUPING_SIZE_MAX);
    const char *obstacle = text_or_null(from, "one_per_process_because", SPEC_PREFIX_BYTES_MAX);
    double gpus = deployment->template.gpus;

    deployment->grouping = grouping_of(
        &deployment->scaling, (uint32_t)setting_or(settings->replicas_per_process, wanted));
    uint32_t size = deployment->grouping.size;
    if (size == 1 || *from.error)
        return;
    if (obstacle)
        *from.error = alloc_format("%s cannot have several replicas in a process: %s",
                                   deployment->label, obstacle);
    else if (gpus * size > 1 + 1e-6)
        *from.error = alloc_format("%s would have %u replicas of num_gpus %g in a process, which "
                                   "is more than one GPU. Lower num_gpus or replicas_per_process",
                                   deployment->label, size, gpus);
}

static void read_affinity(struct fields from, struct spec_deployment *deployment)
{
    if (!json_is_string(json_object_get(from.object, "affinity_header")))
        return;
    deployment->affinity_header = text(from, "affinity_header", SPEC_NAME_BYTES_MAX);
    deployment->affinity_keys =
        (uint32_t)fmin(number(from, "affinity_keys", 1, INFINITY), AFFINITY_KEYS_MAX);
}

static void read_deployment(struct fields from, struct spec_deployment *deployment,
                            const struct settings *settings)
{
    deployment->json = from.object;
    deployment->runtime_config = json_string_value(json_object_get(from.object, "runtime_config"));
    deployment->name = text(from, "name", SPEC_NAME_BYTES_MAX);
    read_template(inside(from, json_object_get(from.object, "template")), &deployment->template,
                  settings);
    deployment->label = alloc_format("%s/%s", from.owner, deployment->name);
    deployment->takes_any_gpu = flag(from, "takes_any_gpu");
    deployment->is_pinned = flag(from, "pinned");
    deployment->shares_weights = settings->share_weights || flag(from, "share_weights");
    deployment->auto_batches = settings->auto_batch || flag(from, "auto_batch");
    deployment->gpu_bytes = (uint64_t)number(from, "gpu_memory_bytes", 0, HUGE_BYTES);
    deployment->calls = list(from, "calls", 0, SPEC_DEPLOYMENTS_MAX);
    read_lanes(from, deployment, settings);
    read_replica_limits(from, deployment, settings);
    read_refusals(from, deployment);
    bool is_fixed = read_scaling(inside(from, json_object_get(from.object, "scaling")),
                                 &deployment->scaling, settings);
    json_t *evictable = json_object_get(from.object, "evictable");
    deployment->keeps_state = json_is_null(evictable) ? is_fixed : !json_is_true(evictable);
    read_grouping(from, deployment, settings);

    double waiting_max = number_or(from, "max_queued_requests", 0, 1e18, QUEUE_UNLIMITED);
    double timeout_s = number_or(from, "request_timeout_s", 0, LONG_S, LONG_S);
    double drain_s = number(from, "drain_timeout_s", 0, LONG_S);
    const char *format = settings->no_access_log ? "off" : text(from, "access_log", 8);

    waiting_max = setting_or(settings->max_queued_requests, waiting_max);
    deployment->waiting_max = (uint32_t)fmin(waiting_max, QUEUE_UNLIMITED);
    deployment->timeout_ns = units_ns(setting_or(settings->request_timeout_s, timeout_s));
    deployment->timeout_excludes_calls =
        settings->request_timeout_s < 0 && flag(from, "timeout_excludes_calls");
    deployment->drain_timeout_ns = units_ns(setting_or(settings->drain_timeout_s, drain_s));
    deployment->cuts_streams = settings->drain_timeout_s >= 0 || flag(from, "cuts_streams");
    deployment->repeatable = setting_or(settings->retries, flag(from, "repeatable")) > 0;
    read_affinity(from, deployment);
    deployment->start_attempts = (uint32_t)number(from, "start_attempts", 0, 1e9);
    deployment->health_period_s = number(from, "health_check_period_s", 0, LONG_S);
    deployment->health_timeout_ns = units_ns(number(from, "health_check_timeout_s", 0, LONG_S));
    deployment->access_log = !strcmp(format, "off")    ? SPEC_LOG_OFF
                             : !strcmp(format, "json") ? SPEC_LOG_JSON
                                                       : SPEC_LOG_TEXT;
}

static const char *read_route(struct fields from)
{
    const char *prefix = text_or_null(from, "route_prefix", SPEC_PREFIX_BYTES_MAX);

    if (prefix && !strcmp(prefix, "/"))
        return "";
    if (prefix && (prefix[0] != '/' || prefix[strlen(prefix) - 1] == '/'))
        complain(from, "the route prefix", alloc_string("like /api: a slash first, and none last"));
    return prefix;
}

const struct spec_deployment *spec_find_callee(const struct spec_app *app,
                                               const struct spec_deployment *caller, json_t *name)
{
    for (const struct spec_deployment *later = caller + 1;
         json_is_string(name) && later < app->deployments + app->deployment_count; later++)
        if (!strcmp(later->name, json_string_value(name)))
            return later;
    return NULL;
}

static void read_probes(struct fields from, struct spec_app *app)
{
    static const char *const kinds[] = {[PROBE_ALIVE] = "alive",
                                        [PROBE_READY] = "ready",
                                        [PROBE_METRICS] = "metrics",
                                        [PROBE_COUNTS] = "counts",
                                        [PROBE_OWN] = "own"};
    json_t *probes = list(from, "probes", 0, PROBES_MAX), *item;
    size_t index;

    app->probe_count = json_array_size(probes);
    app->probes = alloc_zeroed(app->probe_count, sizeof *app->probes);
    json_array_foreach (probes, index, item) {
        struct spec_probe *probe = &app->probes[index];
        const char *kind = text(inside(from, item), "kind", 8);
        probe->path = text(inside(from, item), "path", SPEC_PREFIX_BYTES_MAX);
        probe->body = json_string_value(json_object_get(item, "body"));
        while (probe->kind < PROBE_OWN && strcmp(kind, kinds[probe->kind]) != 0)
            probe->kind++;
        if (strcmp(kind, kinds[probe->kind]) != 0)
            complain(from, "a probe's kind", alloc_string("one that this build knows"));
        if (!probe->body)
            complain(from, "a probe's body", alloc_string("text"));
    }
}

char *spec_read_app(struct spec_app *app, json_t *description, const struct settings *settings)
{
    char *error = NULL;
    struct fields from = {description, app->name, &error};
    json_t *deployments = list(from, "deployments", 1, SPEC_DEPLOYMENTS_MAX), *item;
    size_t index;

    json_array_append(app->messages, description);
    app->description = description;
    app->snapshot = json_object_get(description, "snapshot");
    app->sources = json_object_get(description, "sources");
    app->fingerprint = json_string_value(json_object_get(description, "fingerprint"));
    app->route_prefix = read_route(from);
    app->refuses_other_origins = flag(from, "refuses_other_origins");
    read_probes(from, app);
    app->deployment_count = json_array_size(deployments);
    app->deployments = alloc_zeroed(app->deployment_count, sizeof *app->deployments);
    json_array_foreach (deployments, index, item)
        read_deployment(inside(from, item), &app->deployments[index], settings);
    for (size_t i = 0; i < app->deployment_count; i++) {
        json_array_foreach (app->deployments[i].calls, index, item)
            if (!spec_find_callee(app, &app->deployments[i], item))
                complain(from, "a callee", alloc_string("a later deployment of the same app"));
        for (size_t earlier = 0; earlier < i; earlier++)
            if (!strcmp(app->deployments[earlier].name, app->deployments[i].name))
                complain(from, app->deployments[i].name,
                         alloc_string("the name of only one deployment"));
    }
    return error;
}

char *spec_read_guess(struct spec_app *app, json_t *template, const struct settings *settings)
{
    char *error = NULL;

    json_array_append(app->messages, template);
    read_template((struct fields){template, app->name, &error}, &app->guess, settings);
    return error;
}

/* An origin that is written in any other way would never match a browser's. */
static const char *read_origins(struct fields from, const struct settings *settings)
{
    const char *origins = settings->allowed_origins
                              ? settings->allowed_origins
                              : text_or_null(from, "allowed_origins", ORIGINS_BYTES_MAX);
    regex_t form;

    if (!origins)
        return "";
#define ORIGIN "([*]|null|[[:alpha:]][[:alnum:]+.-]*://[][[:alnum:]:._-]+)"
    regcomp(&form, "^" ORIGIN "(," ORIGIN ")*$", REG_EXTENDED | REG_NOSUB);
#undef ORIGIN
    if (regexec(&form, origins, 0, NULL, 0))
        complain(from, "each allowed origin",
                 alloc_string("* or like https://example.com:8443, with no path or space"));
    regfree(&form);
    return origins;
}

static void read_machine(struct fields from, struct spec *spec, const struct settings *settings)
{
    const char *host = text_or_null(from, "admin_host", SPEC_NAME_BYTES_MAX);
    const char *format = settings->log_format
                             ? settings->log_format
                             : text_or_null(from, "log_format", SPEC_NAME_BYTES_MAX);
    bool has_keys = json_is_string(json_object_get(from.object, "api_key_file"));
    const char *key_file = has_keys ? text(from, "api_key_file", PATH_MAX) : NULL;
    double body_bytes = number_or(from, "max_body_bytes", 0, HUGE_BYTES, BODY_BYTES_MAX_DEFAULT);
    double memory_bytes = number_or(from, "memory_bytes", 1, HUGE_BYTES, -1);

    spec->api_key_file = settings->api_key_file ? settings->api_key_file : key_file;
    spec->allowed_origins = read_origins(from, settings);
    spec->admin_host = settings->admin_host ? settings->admin_host : host ? host : "127.0.0.1";
    spec->admin_port =
        (int)setting_or(settings->admin_port, number_or(from, "admin_port", 0, 65535, -1));
    spec->agent_port =
        (uint16_t)setting_or(settings->agent_port, number_or(from, "agent_port", 1, 65535, 0));
    spec->logs_json = format && !strcmp(format, "json");
    spec->body_bytes_max = (uint64_t)setting_or(settings->body_bytes_max, body_bytes);
    spec->cores = setting_or(settings->cpus, number_or(from, "cpus", 0.01, 1e5, cores_available()));
    memory_bytes = setting_or(settings->memory_bytes, memory_bytes);
    spec->memory_bytes = memory_bytes < 0 ? 0 : (uint64_t)fmax(memory_bytes, 1);
    spec->max_wait_ns =
        units_ns(number_or(from, "max_wait_s", 0, LONG_S, units_seconds(PLAN_MAX_WAIT_NS)));
}

char *spec_read_manifest(struct spec *spec, json_t *manifest, const struct settings *settings)
{
    char *error = NULL;
    struct fields from = {manifest, settings->target, &error};
    struct fields http = inside(from, json_object_get(manifest, "http"));

    spec->manifest = json_incref(manifest);
    spec->is_file = flag(from, "is_file");
    number(from, "version", SPEC_VERSION, SPEC_VERSION);
    const char *host = text_or_null(http, "host", SPEC_NAME_BYTES_MAX);
    spec->host = settings->host ? settings->host : host ? host : "127.0.0.1";
    spec->port = (uint16_t)setting_or(settings->port, number_or(http, "port", 0, 65535, 8000));
    spec->keep_alive_ns =
        units_ns(number_or(http, "keep_alive_s", 0, LONG_S, units_seconds(LISTENER_KEEP_ALIVE_NS)));
    spec->not_found_reply = read_reply(http, "not_found_reply", 404, "Not Found");
    spec->opens_early = flag(http, "opens_early");
    read_machine(inside(from, json_object_get(manifest, "machine")), spec, settings);

    json_t *apps = list(from, "apps", 0, SPEC_APPS_MAX);
    spec->apps = alloc_zeroed(json_array_size(apps), sizeof *spec->apps);
    while (!error && spec->app_count < json_array_size(apps)) {
        json_t *item = json_array_get(apps, spec->app_count);
        struct spec_app *app = &spec->apps[spec->app_count++];
        app->request = json_pack("[O s?]", item, settings->folder);
        app->messages = json_array();
        app->folder = json_string_value(json_array_get(app->request, 1));
        app->flags = settings_encode(settings);
        app->name = text(inside(from, item), "name", SPEC_NAME_BYTES_MAX);
        if (!error)
            error = spec_read_guess(app, json_object_get(item, "template"), settings);
    }
    return error;
}

static void share_cores(struct spec *spec)
{
    size_t count = 0;
    for (size_t i = 0; i < spec->app_count; i++)
        count += spec->apps[i].deployment_count;

    struct threads_need *claims = alloc_zeroed(count, sizeof *claims), *claim = claims;
    SPEC_EACH_DEPLOYMENT (deployment, spec)
        *claim++ = (struct threads_need){.cpus = deployment->template.cpus,
                                         .replicas = spec_first_replicas(deployment)};
    threads_share(claims, count, spec->cores);
    claim = claims;
    SPEC_EACH_DEPLOYMENT (deployment, spec)
        deployment->threads = claim++->threads;
    free(claims);
}

char *spec_check_conflict(const struct spec_app *earlier, const struct spec_app *app)
{
    if (!strcmp(app->name, earlier->name))
        return alloc_format("two apps are named %s. Rename one", app->name);
    if (app->route_prefix && spec_has_same_route(app, earlier))
        return alloc_format("%s and %s both have the route prefix %s. Change one", earlier->name,
                            app->name, spec_route(app));
    return NULL;
}

/* Quadratic in the number of apps, once. */
char *spec_finish(struct spec *spec)
{
    for (const struct spec_app *a = spec->apps; a < spec->apps + spec->app_count; a++) {
        for (const struct spec_app *b = spec->apps; b < a; b++) {
            char *error = spec_check_conflict(b, a);
            if (error)
                return error;
        }
    }
    share_cores(spec);
    return NULL;
}

void spec_app_fini(struct spec_app *app)
{
    for (size_t i = 0; i < app->deployment_count; i++)
        free(app->deployments[i].label);
    free(app->deployments);
    free(app->probes);
    json_decref(app->messages);
    json_decref(app->request);
    json_decref(app->flags);
    *app = (struct spec_app){0};
}

void spec_fini(struct spec *spec)
{
    for (size_t i = 0; i < spec->app_count; i++)
        spec_app_fini(&spec->apps[i]);
    free(spec->apps);
    json_decref(spec->manifest);
}
