#include "admin/control.h"

#include "base/alloc.h"

#include <stdlib.h>
#include <unistd.h>

enum { CONNECTIONS_MAX = 256 };

/* ---- Answering ---- */

/* Sends `json` as a whole reply with `status`, or as one line of a reply that has started. A status
 * of 0 means that more lines follow. Takes `json`, which may be NULL. */
static void send_json(struct stream *stream, int status, json_t *json)
{
    char *text = json_dumps(json, JSON_COMPACT), *line = alloc_format("%s\n", text ? text : "{}");

    if (stream->status)
        stream->carrier->send(stream, bytes_from(line), status != 0);
    else
        stream_answer(stream, status, HTTP_JSON, NULL, bytes_from(line));
    free(line);
    free(text);
    json_decref(json);
}

#define REFUSE(stream, status, ...)                                                                \
    send_json(stream, status, json_pack("{so}", "error", json_sprintf(__VA_ARGS__)))

static void on_log(void *stream, const char *text)
{
    json_t *note = json_pack("{ss}", "note", text);

    if (note)
        send_json(stream, 0, note);
}

static void on_end(void *stream, json_t *result)
{
    send_json(stream, json_object_get(result, "error") ? 422 : 200, json_incref(result));
}

static void on_gone(struct stream *stream)
{
    rollout_abandon(stream->context);
}

static void submit(struct stream *stream, json_t *body, struct update_request *update)
{
    static const struct stream_events events = {.on_gone = on_gone};
    struct admin *admin = stream->owner;
    struct update_client client = {.on_end = on_end, .context = stream};

    if (admin->stop_requests) {
        REFUSE(stream, 503, "the server is stopping");
        return;
    }
    if (admin->rollout->update_count >= ROLLOUT_UPDATES_MAX) {
        REFUSE(stream, 503, "%d updates are waiting already. Try again later", ROLLOUT_UPDATES_MAX);
        return;
    }
    if (json_is_true(json_object_get(body, "progress"))) {
        struct reply_head head = {200, BYTES(""),
                                  STREAM_HEADERS("content-type", "application/x-ndjson")};
        stream->carrier->start_reply(stream, &head, STREAM_SIZE_UNKNOWN);
        client.on_log = on_log;
    }
    update->body = json_incref(body);
    stream->events = &events;
    stream->context = rollout_submit(admin->rollout, update, client);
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
static void deploy(struct stream *stream, json_t *body)
{
    const struct admin *admin = stream->owner;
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

    const char *wrong = settings_override_flags(settings, json_object_get(body, "flags"));
    if (wrong)
        REFUSE(stream, 400, "the flag %s is out of range", wrong);
    else if (!settings->target || !is_all_text(settings->arguments))
        REFUSE(stream, 400, "give a target, with text for its arguments, or a manifest");
    else
        submit(stream, body, &update);
}

static void delete(struct stream *stream, json_t *body)
{
    struct update_request update = {.app_name = json_string_value(json_object_get(body, "name"))};

    if (!update.app_name)
        REFUSE(stream, 400, "give the name of an app");
    else
        submit(stream, body, &update);
}

static void stop(struct stream *stream, json_t *body)
{
    struct admin *admin = stream->owner;
    bool is_now = json_is_true(json_object_get(body, "now"));

    admin->stop_requests = (unsigned)units_max(admin->stop_requests, is_now ? 2 : 1);
    send_json(stream, 200, json_object());
}

static const struct route {
    const char *path;
    void (*handle)(struct stream *stream, json_t *body);
} routes[] = {{"/deploy", deploy}, {"/delete", delete}, {"/stop", stop}};

static json_t *read_body(const struct http_request *request)
{
    struct bytes text = request->body;
    int fd = request->body_fd;

    if (fd < 0)
        return text.size ? json_loadb(text.data, text.size, 0, NULL) : json_object();

    char *all = alloc_resize(NULL, request->body_bytes);
    bool is_whole = pread(fd, all, request->body_bytes, 0) == (ssize_t)request->body_bytes;
    json_t *json = is_whole ? json_loadb(all, request->body_bytes, 0, NULL) : NULL;
    free(all);
    return json;
}

static void on_request(struct stream *stream)
{
    const struct http_request *request = stream->request;

    for (const struct route *route = routes; route < routes + COUNT_OF(routes); route++) {
        if (!bytes_equal(request->path, bytes_from(route->path)))
            continue;
        json_t *body = read_body(request);
        if (bytes_equal(request->method, BYTES("POST")) && json_is_object(body))
            route->handle(stream, body);
        else
            REFUSE(stream, 400, "POST a JSON object to %s", route->path);
        json_decref(body);
        return;
    }
    admin_handler.on_request(stream);
}

void control_init(struct admin *admin, uv_loop_t *loop)
{
    static const struct stream_handler handler = {.on_request = on_request};
    struct listener *listener = &admin->control;

    listener_init(listener, loop, &handler, admin);
    listener_limit(listener, CONNECTIONS_MAX, "Too many commands are connected. End some.");
    listener->bodies.body_bytes_max = WIRE_PAYLOAD_BYTES_MAX;
}
