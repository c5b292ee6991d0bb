#include "ingress/ingress.h"

#include "core/apps.h"
#include "core/request.h"
#include "http/loopback.h"
#include "ingress/calls.h"
#include "telemetry/access_log.h"
#include "telemetry/exposition.h"

#include <stdlib.h>
#include <sys/resource.h>

enum { DESCRIPTORS_MAX = 1 << 20 };

/* ---- Probes ---- */

static void answer(struct stream *stream, int status, const char *text)
{
    stream_answer(stream, status, HTTP_TEXT, NULL, bytes_from(text));
}

/* Answers 200 if any app can serve, so that one failing app does not take out the whole node. */
static void answer_health(struct ingress *ingress, struct stream *stream)
{
    bool has_apps = false, can_serve = false;

    APPS_EACH (app, ingress->deployments) {
        if (app->state != APP_ACTIVE)
            continue;
        const struct deployment *first = app_deployment(app, 0);
        has_apps = true;
        can_serve = !deployment_refusal(first) || !first->spec->scaling.max_replicas;
        if (can_serve)
            break;
    }
    if (stream->is_draining)
        answer(stream, 503, "The server is stopping.");
    else if (!ingress->deployments->has_started)
        answer(stream, 503, "The apps are starting.");
    else if (!has_apps)
        answer(stream, 503, "The server has no app.");
    else if (!can_serve)
        answer(stream, 503, "The replicas fail to start. The server's log says why.");
    else
        answer(stream, 200, "success");
}

/* Answers with `body` if the app's first `needed` deployments can take requests, or with a 503. */
static void answer_if_serving(const struct deployment *deployment, struct stream *stream,
                              size_t needed, const char *body)
{
    const char *refusal = NULL;

    for (size_t i = 0; i < needed && !refusal; i++)
        refusal = deployment_refusal(app_deployment(app_of(deployment), i));
    if (!refusal && !deployment->deployments->has_started)
        refusal = "the apps are starting";
    answer(stream, refusal ? 503 : 200, refusal ? refusal : body);
}

/* Queues a request from the public port, which is never a call, whatever it contains. */
static void begin_request(struct deployment *deployment, struct stream *stream, struct bytes path)
{
    enum wire_kind kind = stream->request->wants_websocket ? WIRE_KIND_WEBSOCKET : WIRE_KIND_HTTP;

    request_begin(deployment, stream, path, kind, NULL);
}

static void answer_probe(struct deployment *deployment, struct stream *stream,
                         const struct spec_probe *probe)
{
    struct buffer text = {0};

    switch (probe->kind) {
    case PROBE_ALIVE:
        answer_if_serving(deployment, stream, 1, probe->body);
        break;
    case PROBE_READY:
        answer_if_serving(deployment, stream, deployment->app->deployment_count, probe->body);
        break;
    case PROBE_METRICS:
        user_metrics_write(&deployment->deployments->user_metrics,
                           bytes_from(deployment->app->name), &text);
        stream_answer(stream, 200, EXPOSITION_TYPE, NULL, buffer_bytes(&text));
        break;
    case PROBE_COUNTS: { /* The probe's body has the names of two metrics, with a space between. */
        const struct queue *queue = &deployment->dispatch.queue;
        struct bytes names = bytes_from(probe->body), first = bytes_before(names, ' ');
        buffer_add_format(&text, "%.*s %u\n%.*s %u\n", BYTES_ARGS(first), queue->running,
                          BYTES_ARGS(bytes_after(names, first.size + 1)), queue->waiting);
        stream_answer(stream, 200, HTTP_TEXT, NULL, buffer_bytes(&text));
        break;
    }
    case PROBE_OWN:
        begin_request(deployment, stream, bytes_from(probe->path));
        break;
    }
    buffer_fini(&text);
}

/* ---- Routing ---- */

/* Where a request goes. */
struct destination {
    struct deployment *deployment;  /* NULL if no app has the path. */
    struct bytes path;              /* What follows the app's route prefix. */
    const struct spec_probe *probe; /* NULL unless the request is one of the app's probes. */
};

static struct destination route(const struct stream *stream)
{
    const struct ingress *ingress = stream->owner;
    struct bytes method = stream->request->method;
    struct destination to = {0};

    to.deployment = router_find(&ingress->apps, stream->request->path, &to.path);
    if (!to.path.size)
        to.path = BYTES("/");
    if (to.deployment && (bytes_equal(method, BYTES("GET")) || bytes_equal(method, BYTES("HEAD"))))
        to.probe = request_find_probe(to.deployment, to.path);
    return to;
}

/* Logs a request that was answered before it reached a deployment. */
static void log_unrouted(struct stream *stream)
{
    struct ingress *ingress = stream->owner;
    struct access_entry entry = {.stream = stream, .status = stream->status};

    access_log_write(ingress->deployments->access_log, ingress->access_log, &entry);
}

static void answer_not_found(const struct ingress *ingress, struct stream *stream)
{
    const struct spec_reply *reply = &ingress->deployments->spec.not_found_reply;
    struct buffer path = {0};

    buffer_add_escaped(&path, bytes_before(stream->request->target, '?'));
    buffer_add(&path, BYTES("\0"));
    char *text = request_fill_reply(reply, (const char *[]){"{path}", path.memory, NULL});
    stream_answer(stream, reply->status, reply->content_type, NULL, bytes_from(text));
    log_unrouted(stream);
    free(text);
    buffer_fini(&path);
}

static bool is_allowed(struct bytes origin, const char *allowed)
{
    for (struct bytes rest = bytes_from(allowed), item; rest.size;
         rest = bytes_after(rest, item.size + 1)) {
        item = bytes_before(rest, ',');
        if (bytes_equal(item, BYTES("*")) || bytes_equal_nocase(item, origin))
            return true;
    }
    return false;
}

/* Returns whether a web page of another site is using a loopback port that needs no key. */
static bool is_from_foreign_page(const struct ingress *ingress, const struct stream *stream)
{
    struct bytes origin;

    return !ingress->auth && ingress->listener.is_loopback &&
           stream_find_header(stream, BYTES("origin"), &origin) &&
           !loopback_has_host(
               bytes_after(origin, bytes_before(origin, ':').size + strlen("://"))) &&
           !is_allowed(origin, ingress->deployments->spec.allowed_origins);
}

static void on_request(struct stream *stream)
{
    struct ingress *ingress = stream->owner;
    const struct http_request *request = stream->request;
    struct destination to = route(stream);

    if (bytes_equal(request->path, BYTES("/-/healthz"))) {
        answer_health(ingress, stream);
    } else if (bytes_equal(request->path, BYTES("/-/routes"))) {
        stream_answer(stream, 200, HTTP_JSON, NULL, bytes_from(ingress->routes_json));
    } else if (!to.deployment) {
        answer_not_found(ingress, stream);
    } else if (to.deployment->app->refuses_other_origins && is_from_foreign_page(ingress, stream)) {
        answer(stream, 403,
               "This server takes no requests from web pages of other origins. To allow this "
               "Origin, start it with --allowed-origins, or with --api-key-file.");
        log_unrouted(stream);
    } else if (to.probe) {
        answer_probe(to.deployment, stream, to.probe);
    } else {
        begin_request(to.deployment, stream, to.path);
    }
}

static bool is_health_probe(const struct stream *stream)
{
    const struct http_request *request = stream->request;
    const struct spec_probe *probe = route(stream).probe;

    if (request->has_body || request->wants_websocket)
        return false;
    return bytes_equal(request->path, BYTES("/-/healthz")) ||
           (probe && probe->kind != PROBE_METRICS && probe->kind != PROBE_COUNTS);
}

static const char *authorize(struct stream *stream)
{
    struct ingress *ingress = stream->owner;
    const char *denial = auth_authorize(ingress->auth, stream);

    return denial && !is_health_probe(stream) ? denial : NULL;
}

static struct account *find_account(struct stream *stream)
{
    struct deployment *deployment = route(stream).deployment;

    return deployment ? deployment->dispatch.account : NULL;
}

static void on_delivered(struct stream *stream, uint64_t waited_ns)
{
    struct deployment *deployment = route(stream).deployment;

    if (deployment)
        deployment->metering.meter.open.reply_ns += waited_ns;
}

const struct stream_handler ingress_handler = {
    .on_request = on_request,
    .authorize = authorize,
    /* Ask for Bearer, not Basic, with which a browser would add the key to any site's requests. */
    .challenge = "Bearer realm=\"hotdesk\"",
    .find_account = find_account,
    .on_refused = log_unrouted,
    .on_delivered = on_delivered,
};

/* ---- Setting up ---- */

/* Returns what replicas and templates leave of the memory budget, for buffers. */
static uint64_t count_room(const struct listener *listener)
{
    const struct deployments *deployments = ((struct ingress *)listener->owner)->deployments;
    const struct store_usage *held = &listener->bodies.store->held;
    uint64_t used_bytes =
        units_less(deployments->scanner.others_bytes, held->memory_bytes + held->unspooled_bytes);

    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        used_bytes += deployment_host_bytes(deployment);
    return units_less(deployments->plan.host_budget_bytes, used_bytes);
}

static size_t raise_descriptor_limit(void)
{
    struct rlimit limit;

    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = units_min(limit.rlim_max, DESCRIPTORS_MAX);
    setrlimit(RLIMIT_NOFILE, &limit);
    getrlimit(RLIMIT_NOFILE, &limit);
    return limit.rlim_cur;
}

void ingress_init(struct ingress *ingress, struct deployments *deployments)
{
    static const char full_text[] = "The server has as many connections as `ulimit -Hn` allows.";
    size_t descriptors = raise_descriptor_limit();

    *ingress = (struct ingress){.deployments = deployments};
    listener_init(&ingress->listener, deployments->loop, &ingress_handler, ingress);
    listener_init(&ingress->calls, deployments->loop, &calls_handler, ingress);
    listener_limit(&ingress->listener, descriptors * 3 / 5, full_text);
    listener_limit(&ingress->calls, descriptors / 4, full_text); /* The rest are for replicas. */
    ingress->listener.count_room = ingress->calls.count_room = count_room;
    ingress->calls.bodies.store = &ingress->listener.store;
    deployments->scanner.spilled_bytes = &ingress->listener.store.files_in_memory_bytes;
}

bool ingress_configure(struct ingress *ingress, const struct spec *spec)
{
    ingress->listener.keep_alive_ns = spec->keep_alive_ns;
    ingress->listener.bodies.body_bytes_max = spec->body_bytes_max;
    ingress->listener.bodies.size_advice = "--max-body-size sets this limit.";
    ingress->auth = spec->api_key_file ? auth_new(spec->api_key_file) : NULL;
    return ingress->auth || !spec->api_key_file;
}

void ingress_route(struct ingress *ingress)
{
    json_t *routes = json_object();

    router_fini(&ingress->apps);
    free(ingress->routes_json);
    ingress->access_log = SPEC_LOG_OFF;
    LIST_EACH (deployment, &ingress->deployments->all, struct deployment, link) {
        const struct spec_app *app = deployment->app;
        /* Route the server's initial apps while they start, so requests queue; others once
         * active. */
        bool is_first =
            app_of(deployment)->state == APP_PENDING && !ingress->deployments->has_started;
        if (app_of(deployment)->state != APP_ACTIVE && !is_first)
            continue;
        if (app->route_prefix && deployment->spec == app->deployments) {
            router_add(&ingress->apps, app->route_prefix, deployment);
            json_object_set_new(routes, spec_route(app), json_string(app->name));
        }
        if (ingress->access_log == SPEC_LOG_OFF)
            ingress->access_log = deployment->spec->access_log;
    }
    ingress->routes_json = json_dumps(routes, JSON_COMPACT);
    json_decref(routes);
}

void ingress_fini(struct ingress *ingress)
{
    listener_fini(&ingress->listener);
    listener_fini(&ingress->calls);
    auth_free(ingress->auth);
    router_fini(&ingress->apps);
    free(ingress->routes_json);
}
