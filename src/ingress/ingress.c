#include "ingress/ingress.h"

#include "core/apps.h"
#include "core/request.h"
#include "core/websocket.h"
#include "ingress/loopback.h"
#include "telemetry/access_log.h"
#include "telemetry/exposition.h"

#include <stdlib.h>

static void log_unrouted(struct connection *connection, int status)
{
    struct ingress *ingress = connection->group->owner;
    struct access_entry entry = {.connection = connection, .status = status};

    if (ingress->access_log != SPEC_LOG_OFF)
        access_log_write(ingress->deployments->access_log, ingress->access_log, &entry);
}

static void answer(struct connection *connection, int status, const char *text)
{
    connection_answer(connection, status, HTTP_TEXT, BYTES(""), bytes_from(text));
}

/* One app that cannot start is no reason to take the others out of service. */
static void answer_health(struct ingress *ingress, struct connection *connection)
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
    if (connection->group->closing)
        answer(connection, 503, "The server is stopping.");
    else if (!ingress->deployments->has_started)
        answer(connection, 503, "The apps are starting.");
    else if (!has_apps)
        answer(connection, 503, "The server has no app.");
    else if (!can_serve)
        answer(connection, 503, "The replicas fail to start. The server's log says why.");
    else
        answer(connection, 200, "success");
}

static void answer_metrics(const struct deployment *deployment, struct connection *connection)
{
    struct buffer text = {0};

    user_metrics_write(&deployment->deployments->user_metrics, bytes_from(deployment->app->name),
                       &text);
    connection_answer(connection, 200, EXPOSITION_TYPE, BYTES(""), buffer_bytes(&text));
    buffer_fini(&text);
}

static void answer_counts(struct deployment *deployment, struct connection *connection,
                          struct bytes names)
{
    const struct queue *queue = &deployment->dispatch.queue;
    struct bytes first = bytes_before(names, ' ');
    struct buffer text = {0};

    dispatch_collect(deployment);
    buffer_add_format(&text, "%.*s %u\n%.*s %u\n", BYTES_ARGS(first), queue->running,
                      BYTES_ARGS(bytes_after(names, first.size + 1)), queue->waiting);
    connection_answer(connection, 200, HTTP_TEXT, BYTES(""), buffer_bytes(&text));
    buffer_fini(&text);
}

/* It says `body` if the first `needed` deployments of its app can take requests. */
static void answer_if_serving(const struct deployment *deployment, struct connection *connection,
                              size_t needed, const char *body)
{
    const char *refusal = NULL;

    for (size_t i = 0; i < needed && !refusal; i++)
        refusal = deployment_refusal(app_deployment(app_of(deployment), i));
    if (!refusal && !deployment->deployments->has_started)
        refusal = "the apps are starting";
    answer(connection, refusal ? 503 : 200, refusal ? refusal : body);
}

static void answer_probe(struct deployment *deployment, struct connection *connection,
                         const struct spec_probe *probe)
{
    switch (probe->kind) {
    case PROBE_ALIVE:
        answer_if_serving(deployment, connection, 1, probe->body);
        break;
    case PROBE_READY:
        answer_if_serving(deployment, connection, deployment->app->deployment_count, probe->body);
        break;
    case PROBE_METRICS:
        answer_metrics(deployment, connection);
        break;
    case PROBE_COUNTS:
        answer_counts(deployment, connection, bytes_from(probe->body));
        break;
    case PROBE_OWN:
        request_begin(deployment, connection, bytes_from(probe->path));
        break;
    }
}

static const struct spec_probe *find_probe(const struct deployment *deployment, struct bytes method,
                                           struct bytes path)
{
    const struct spec_app *app = deployment->app;

    if (!bytes_equal(method, BYTES("GET")) && !bytes_equal(method, BYTES("HEAD")))
        return NULL;
    for (size_t i = 0; i < app->probe_count; i++)
        if (bytes_equal(path, bytes_from(app->probes[i].path)))
            return &app->probes[i];
    return NULL;
}

static void answer_not_found(struct connection *connection)
{
    struct buffer text = {0};

    buffer_add(&text, BYTES("Path '"));
    buffer_add_escaped(&text, bytes_before(connection->parser.request.target, '?'));
    buffer_add(&text, BYTES("' not found. Ping http://.../-/routes for available routes."));
    connection_answer(connection, 404, HTTP_TEXT, BYTES(""), buffer_bytes(&text));
    log_unrouted(connection, 404);
    buffer_fini(&text);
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

static bool is_from_foreign_page(const struct ingress *ingress, const struct http_request *request)
{
    struct bytes origin;

    return !ingress->auth && parser_find_header(request, BYTES("origin"), &origin) &&
           !loopback_has_origin(origin) && loopback_has_listener(&ingress->listener) &&
           !is_allowed(origin, ingress->deployments->loader->spec.allowed_origins);
}

static void on_request(struct connection *connection)
{
    struct ingress *ingress = connection->group->owner;
    const struct http_request *request = &connection->parser.request;
    struct bytes rest;

    if (bytes_equal(request->path, BYTES("/-/healthz"))) {
        answer_health(ingress, connection);
        return;
    }
    if (bytes_equal(request->path, BYTES("/-/routes"))) {
        connection_answer(connection, 200, HTTP_JSON, BYTES(""), bytes_from(ingress->routes_json));
        return;
    }
    struct deployment *deployment = router_find(&ingress->apps, request->path, &rest);
    if (!deployment) {
        answer_not_found(connection);
        return;
    }
    if (deployment->app->refuses_other_origins && is_from_foreign_page(ingress, request)) {
        answer(connection, 403,
               "This server takes no requests from web pages of other origins. To allow this "
               "Origin, start it with --allowed-origins, or with --api-key-file.");
        log_unrouted(connection, 403);
        return;
    }
    int refusal = request->wants_websocket ? websocket_refuse(connection) : 0;
    if (refusal) {
        log_unrouted(connection, refusal);
    } else {
        rest = rest.size ? rest : BYTES("/");
        const struct spec_probe *probe = find_probe(deployment, request->method, rest);
        if (probe)
            answer_probe(deployment, connection, probe);
        else
            request_begin(deployment, connection, rest);
    }
}

static bool is_health_probe(const struct ingress *ingress, const struct parser *parser)
{
    const struct http_request *request = &parser->request;
    struct bytes rest;

    if (parser_expects_body(parser) || request->wants_websocket)
        return false;
    if (bytes_equal(request->path, BYTES("/-/healthz")))
        return true;
    const struct deployment *deployment = router_find(&ingress->apps, request->path, &rest);
    const struct spec_probe *probe =
        deployment ? find_probe(deployment, request->method, rest.size ? rest : BYTES("/")) : NULL;
    return probe && probe->kind != PROBE_METRICS && probe->kind != PROBE_COUNTS;
}

static const char *authorize(struct connection *connection)
{
    struct ingress *ingress = connection->group->owner;
    const char *objection = auth_authorize(ingress->auth, connection);

    return objection && !is_health_probe(ingress, &connection->parser) ? objection : NULL;
}

/* A browser that was asked for Basic would add the key to what any other site has it send here. */
void ingress_require_key(struct ingress *ingress, struct auth *auth)
{
    ingress->auth = auth;
    ingress->listener.connections.authorize = authorize;
    ingress->listener.connections.challenge =
        BYTES("www-authenticate: Bearer realm=\"hotdesk\"\r\n");
}

static void on_delivered(struct connection *connection, uint64_t waited_ns)
{
    struct ingress *ingress = connection->group->owner;
    struct bytes rest;
    struct deployment *deployment =
        router_find(&ingress->apps, connection->parser.request.path, &rest);

    if (deployment)
        deployment->metering.meter.open.reply_ns += waited_ns;
}

static void on_input(struct connection *connection)
{
    struct request *request = connection->context;

    if (request->websocket)
        websocket_read(request);
}

void ingress_init(struct ingress *ingress, struct deployments *deployments)
{
    static const struct http_handler handler = {on_request,   request_on_gone, request_on_flushed,
                                                log_unrouted, on_delivered,    on_input};

    *ingress = (struct ingress){.deployments = deployments};
    listener_init(&ingress->listener, deployments->loop, &handler, ingress);
}

void ingress_route(struct ingress *ingress)
{
    json_t *routes = json_object();

    router_fini(&ingress->apps);
    free(ingress->routes_json);
    ingress->access_log = SPEC_LOG_OFF;
    LIST_EACH (deployment, &ingress->deployments->all, struct deployment, link) {
        const struct spec_app *app = deployment->app;
        /* The first apps hold their requests while they start. Later ones might yet fail. */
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
    router_fini(&ingress->apps);
    free(ingress->routes_json);
}
