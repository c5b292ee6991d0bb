#include "admin/admin.h"

#include "admin/explain.h"
#include "admin/metrics.h"
#include "admin/status.h"
#include "base/url.h"
#include "ingress/loopback.h"
#include "telemetry/exposition.h"

#include <stdio.h>
#include <stdlib.h>

extern const char dashboard_html[], dashboard_css[], dashboard_js[], dashboard_charts_js[];

/* The page may load nothing from elsewhere, and run no inline script, such as in an app's name. */
#define CONTENT_POLICY                                                                             \
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "                \
    "img-src data:; base-uri 'none'; frame-ancestors 'none'"

/* Takes `json`, and returns the status 200. */
static int add_json(struct buffer *body, json_t *json)
{
    char *text = json_dumps(json, JSON_COMPACT | JSON_REAL_PRECISION(13));

    buffer_add(body, bytes_from(text ? text : "null"));
    free(text);
    json_decref(json);
    return 200;
}

/* Returns a query parameter's value, still encoded. Its `data` is NULL if it is absent. */
static struct bytes find_parameter(struct bytes query, struct bytes name)
{
    for (struct bytes pair; query.size; query = bytes_after(query, pair.size + 1)) {
        pair = bytes_before(query, '&');
        if (bytes_equal(bytes_before(pair, '='), name))
            return bytes_after(pair, name.size + 1);
    }
    return (struct bytes){0};
}

/* Each writer returns a status: 200, or 400 with a body that says what is wrong with the query. */
typedef int route_writer(struct admin *admin, struct bytes query, struct buffer *body);

static int write_status(struct admin *admin, struct bytes query, struct buffer *body)
{
    (void)query;
    return add_json(body, status_describe(admin->rollout));
}

static int write_explain(struct admin *admin, struct bytes query, struct buffer *body)
{
    double window_s = units_seconds(METER_WINDOW_NS), most_s = units_seconds(METER_WINDOW_MAX_NS);
    struct bytes given = find_parameter(query, BYTES("window"));
    char text[32], *end = text;

    if (given.data && snprintf(text, sizeof text, "%.*s", BYTES_ARGS(given)) < (int)sizeof text)
        window_s = strtod(text, &end);
    if (end == text + given.size && window_s >= 1 && window_s <= most_s)
        return add_json(body, explain_describe(admin->rollout->deployments, units_ns(window_s)));
    buffer_add_format(body, "window takes a number of seconds from 1 to %.0f.", most_s);
    return 400;
}

static int write_metrics(struct admin *admin, struct bytes query, struct buffer *body)
{
    struct buffer scratch = {0};
    struct bytes app = url_decode(find_parameter(query, BYTES("app")), &scratch);

    if (app.size)
        user_metrics_write(&admin->rollout->deployments->user_metrics, app, body);
    else
        metrics_write(admin->rollout->deployments, body);
    buffer_fini(&scratch);
    return 200;
}

static int write_history(struct admin *admin, struct bytes query, struct buffer *body)
{
    char since[32];

    snprintf(since, sizeof since, "%.*s", BYTES_ARGS(find_parameter(query, BYTES("since"))));
    history_write(&admin->history, strtoll(since, NULL, 10), body);
    return 200;
}

/* Paths that begin with /_ are private to the dashboard, and must come last. */
static const struct route {
    const char *path, *content_type;
    route_writer *write;
    const char *text; /* A fixed body, in place of `write`. */
    bool needs_no_key;
} routes[] = {
    {"/", "text/html; charset=utf-8", .text = dashboard_html},
    {"/status", HTTP_JSON, write_status},
    {"/explain", HTTP_JSON, write_explain},
    {"/metrics", EXPOSITION_TYPE, write_metrics},
    {"/-/healthz", HTTP_TEXT, .text = "success", .needs_no_key = true},
    {"/_history", HTTP_JSON, write_history},
    {"/_dashboard.css", "text/css", .text = dashboard_css},
    {"/_dashboard.js", "text/javascript", .text = dashboard_js},
    {"/_charts.js", "text/javascript", .text = dashboard_charts_js},
};

static const struct route *find_route(struct bytes path)
{
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (bytes_equal(path, bytes_from(routes[i].path)))
            return &routes[i];
    return NULL;
}

static bool has_foreign_host(const struct admin *admin, const struct stream *stream)
{
    struct bytes host;

    if (!stream->server.port || !loopback_has_listener(&admin->port))
        return false;
    /* A request with no Host is not from a browser. */
    return stream_find_header(stream, BYTES("host"), &host) && !loopback_has_host(host) &&
           !bytes_equal_nocase(bytes_before(host, ':'),
                               bytes_from(admin->rollout->deployments->spec.admin_host));
}

static const char *authorize(struct stream *stream)
{
    struct admin *admin = stream->owner;
    const struct route *route = find_route(stream->request->path);
    bool is_open = route && (route->needs_no_key || (route->write == write_metrics &&
                                                     loopback_has_listener(&admin->port)));

    if (is_open && !stream->request->has_body)
        return NULL;
    return auth_authorize(admin->rollout->ingress->auth, stream);
}

static void on_request(struct stream *stream)
{
    struct admin *admin = stream->owner;
    const struct http_request *request = stream->request;
    const struct route *route = find_route(request->path);
    struct bytes path, query;
    struct buffer body = {0};

    url_split(request->target, &path, &query);
    if (has_foreign_host(admin, stream)) {
        stream_answer(stream, 403, HTTP_TEXT, NULL,
                      BYTES("This admin port answers only to localhost. To reach it by another "
                            "name, start the server with --admin-host."));
    } else if (!route) {
        buffer_add(&body, BYTES("This is hotdesk's admin port. It has:"));
        for (size_t i = 0; i < COUNT_OF(routes) && routes[i].path[1] != '_'; i++)
            buffer_add_format(&body, " %s", routes[i].path);
        stream_answer(stream, 404, HTTP_TEXT, NULL, buffer_bytes(&body));
    } else if (!bytes_equal(request->method, BYTES("GET")) &&
               !bytes_equal(request->method, BYTES("HEAD"))) {
        stream_answer(stream, 405, HTTP_TEXT, STREAM_HEADERS("allow", "GET, HEAD"),
                      BYTES("The admin port is read-only."));
    } else if (route->text) {
        stream_answer(stream, 200, route->content_type,
                      STREAM_HEADERS("content-security-policy", CONTENT_POLICY,
                                     "x-content-type-options", "nosniff", "cache-control",
                                     "no-cache"),
                      bytes_from(route->text));
    } else {
        int status = route->write(admin, query, &body);
        stream_answer(stream, status, status == 200 ? route->content_type : HTTP_TEXT, NULL,
                      buffer_bytes(&body));
    }
    buffer_fini(&body);
}

const struct stream_handler admin_handler = {
    .on_request = on_request, .authorize = authorize, .challenge = "Basic realm=\"hotdesk\""};
