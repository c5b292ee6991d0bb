#include "admin/control.h"

#include "base/alloc.h"

#include <stdlib.h>
#include <unistd.h>

enum { CONNECTIONS_MAX = 256 };

/* ---- Answering ---- */

static struct bytes line_of(json_t *json)
{
    static struct buffer line;
    char *text = json_dumps(json, JSON_COMPACT);

    buffer_clear(&line);
    buffer_add_format(&line, "%s\n", text ? text : "{}");
    free(text);
    return buffer_bytes(&line);
}

/* Takes `error`. */
static void refuse(struct connection *connection, int status, char *error)
{
    json_t *answer = json_pack("{ss}", "error", error);

    connection_answer(connection, status, HTTP_JSON, BYTES(""), line_of(answer));
    json_decref(answer);
    free(error);
}

static void on_log(void *context, const char *text)
{
    json_t *note = json_pack("{ss}", "note", text);

    if (note)
        connection_send(context, line_of(note), false);
    json_decref(note);
}

static void on_end(void *context, json_t *result)
{
    struct connection *connection = context;

    connection->context = NULL;
    if (connection->has_started_reply)
        connection_send(connection, line_of(result), true);
    else
        connection_answer(connection, json_object_get(result, "error") ? 422 : 200, HTTP_JSON,
                          BYTES(""), line_of(result));
}

static void submit(struct connection *connection, json_t *body, struct update_request *update)
{
    struct admin *admin = connection->group->owner;
    struct update_client client = {.on_end = on_end, .context = connection};

    if (admin->stop_requests) {
        refuse(connection, 503, alloc_string("the server is stopping"));
        return;
    }
    if (admin->rollout->update_count >= ROLLOUT_UPDATES_MAX) {
        refuse(
            connection, 503,
            alloc_format("%d updates are waiting already. Try again later", ROLLOUT_UPDATES_MAX));
        return;
    }
    if (json_is_true(json_object_get(body, "progress"))) {
        struct reply_head head = {200, BYTES(""), BYTES("content-type: application/x-ndjson\r\n")};
        connection_start_reply(connection, &head, REPLY_STREAMED);
        client.on_log = on_log;
    }
    update->body = json_incref(body);
    connection->context = rollout_submit(admin->rollout, update, client);
}

/* ---- Routes ---- */

static bool is_all_text(json_t *arguments)
{
    const char *key;
    json_t *value;

    json_object_foreach (arguments, key, value)
        if (!json_is_string(value))
            return false;
    return json_is_object(arguments);
}

static bool is_our_folder(const char *folder)
{
    char *ours = realpath(".", NULL);
    bool is_ours = ours && !strcmp(ours, folder);

    free(ours);
    return is_ours;
}

/* The server's own flags apply to the new apps too, apart from those that describe its target. */
static void deploy(struct connection *connection, json_t *body)
{
    const struct admin *admin = connection->group->owner;
    const struct settings *own = admin->rollout->settings;
    struct update_request update = {
        .settings = *own,
        .manifest = json_object_get(body, "manifest"),
        .restarts = json_is_true(json_object_get(body, "restart")),
    };
    struct settings *settings = &update.settings;

    if (!json_object_get(body, "arguments"))
        json_object_set_new(body, "arguments", json_object());
    settings->arguments = json_object_get(body, "arguments");
    settings->target = json_string_value(json_object_get(body, "target"));
    settings->folder = json_string_value(json_object_get(body, "folder"));
    settings->app_dir = json_string_value(json_object_get(body, "app_dir"));
    settings->name = json_string_value(json_object_get(body, "name"));
    settings->route_prefix = json_string_value(json_object_get(body, "route_prefix"));
    if (update.manifest && !settings->target)
        settings->target = own->target;
    if (!settings->folder || is_our_folder(settings->folder))
        settings->folder = own->folder;

    const char *wrong = settings_decode(settings, json_object_get(body, "flags"));
    if (wrong)
        refuse(connection, 400, alloc_format("the flag %s is out of range", wrong));
    else if (!settings->target || !is_all_text(settings->arguments))
        refuse(connection, 400,
               alloc_string("give a target, with text for its arguments, or a manifest"));
    else
        submit(connection, body, &update);
}

static void delete(struct connection *connection, json_t *body)
{
    struct update_request update = {.app_name = json_string_value(json_object_get(body, "name"))};

    if (!update.app_name)
        refuse(connection, 400, alloc_string("give the name of an app"));
    else
        submit(connection, body, &update);
}

static void stop(struct connection *connection, json_t *body)
{
    struct admin *admin = connection->group->owner;
    bool is_now = json_is_true(json_object_get(body, "now"));

    admin->stop_requests = (unsigned)units_max(admin->stop_requests, is_now ? 2 : 1);
    connection_answer(connection, 200, HTTP_JSON, BYTES(""), BYTES("{}\n"));
}

static const struct route {
    const char *path;
    void (*handle)(struct connection *connection, json_t *body);
} routes[] = {{"/deploy", deploy}, {"/delete", delete}, {"/stop", stop}};

static json_t *read_body(const struct body *body)
{
    struct bytes text = buffer_bytes(&body->memory);
    int fd = body_fd(body);

    if (fd < 0)
        return text.size ? json_loadb(text.data, text.size, 0, NULL) : json_object();

    char *all = alloc_resize(NULL, body->size);
    bool is_whole = pread(fd, all, body->size, 0) == (ssize_t)body->size;
    json_t *json = is_whole ? json_loadb(all, body->size, 0, NULL) : NULL;
    free(all);
    return json;
}

static void on_request(struct connection *connection)
{
    const struct http_request *request = &connection->parser.request;

    for (const struct route *route = routes; route < routes + COUNT_OF(routes); route++) {
        if (!bytes_equal(request->path, bytes_from(route->path)))
            continue;
        json_t *body = read_body(&request->body);
        if (bytes_equal(request->method, BYTES("POST")) && json_is_object(body))
            route->handle(connection, body);
        else
            refuse(connection, 400, alloc_format("POST a JSON object to %s", route->path));
        json_decref(body);
        return;
    }
    admin_handler.on_request(connection);
}

static void on_gone(struct connection *connection)
{
    if (connection->context)
        rollout_abandon(connection->context);
}

void control_init(struct admin *admin, uv_loop_t *loop)
{
    static const struct http_handler handler = {.on_request = on_request, .on_gone = on_gone};
    struct listener *listener = &admin->control;

    listener_init(listener, loop, &handler, admin);
    listener_limit(listener, CONNECTIONS_MAX, "Too many commands are connected. End some.");
    listener->connections.bodies.body_bytes_max = WIRE_PAYLOAD_BYTES_MAX;
}
