#include "core/request.h"

#include "base/alloc.h"
#include "base/log.h"
#include "core/health.h"
#include "core/replica.h"
#include "core/websocket.h"
#include "http/h1/limits.h"
#include "ingress/calls.h"
#include "telemetry/access_log.h"

#include <stdlib.h>

enum { STATUS_CLIENT_LEFT = 499 }; /* Only ever logged. */

struct timing {
    uint64_t queue_ns, run_ns;
};

static struct timing timing_until_now(const struct request *request)
{
    uint64_t now_ns = uv_hrtime(), started_ns = request->consumer ? request->started_ns : now_ns;
    return (struct timing){started_ns - request->job.arrived_ns, now_ns - started_ns};
}

/* It lasts until the next call. */
static struct bytes server_timing_line(const struct request *request)
{
    static struct buffer line;
    struct timing timing = timing_until_now(request);

    buffer_clear(&line);
    buffer_add(&line, BYTES("server-timing: queue;dur="));
    buffer_add_ms(&line, timing.queue_ns);
    buffer_add(&line, BYTES(", run;dur="));
    buffer_add_ms(&line, timing.run_ns);
    buffer_add(&line, BYTES("\r\n"));
    return buffer_bytes(&line);
}

static struct bytes public_id(const struct request *request)
{
    return request_id_bytes(&request->connection->parser.request.id);
}

/* ---- Ending ---- */

enum ending {
    ENDING_ANSWERED,    /* By its replica, in full. */
    ENDING_CLIENT_LEFT, /* There is no one to tell. */
    ENDING_FAILED,      /* The client gets `status` and `text`, or a reply that is cut short. */
};

static void record(const struct request *request, enum ending ending, int status, bool is_socket)
{
    struct deployment *deployment = request->deployment;
    struct timing timing = timing_until_now(request);

    if (ending == ENDING_ANSWERED)
        plan_on_finished(deployment->planned, timing.run_ns);
    if (request->call)
        calls_note_ended(deployment, request->call);
    memory_scan_soon(&deployment->deployments->scanner);
    deployment->requests++;
    struct metered_request metered = {.status = status,
                                      .is_error = status >= 500 || ending == ENDING_FAILED,
                                      .upload_ns = request->connection->upload_ns,
                                      .queue_ns = timing.queue_ns,
                                      .run_ns = timing.run_ns};
    if (is_socket) /* How long it then stays open is no latency. */
        metered.run_ns = request->handshake_ns;
    else if (request->connection->was_delayed)
        metered.reader_ns = units_min(connection_delayed_ns(request->connection), timing.run_ns);
    deployment->errors += metered.is_error;
    metering_record_request(&deployment->metering, metered);
    if (deployment->spec->access_log != SPEC_LOG_OFF) {
        struct access_entry entry = {.connection = request->connection,
                                     .app = deployment->app->name,
                                     .deployment = deployment->spec->name,
                                     .status = status,
                                     .reply_bytes = request->reply_bytes,
                                     .queue_ns = timing.queue_ns,
                                     .run_ns = timing.run_ns};
        access_log_write(deployment->deployments->access_log, deployment->spec->access_log, &entry);
    }
}

static void end(struct request *request, enum ending ending, int status, const char *content_type,
                const char *text)
{
    struct deployment *deployment = request->deployment;

    if (request->job.state != JOB_NEW)
        dispatch_remove(request);
    bool is_socket = request->websocket;
    if (is_socket)
        websocket_end(request, status);
    if (request->consumer && ending != ENDING_ANSWERED)
        health_abandon_call(request, status == STATUS_CLIENT_LEFT);
    if (is_socket) {
        status = request->status;
    } else if (ending == ENDING_FAILED && request->status) {
        connection_cut_reply(request->connection);
    } else if (ending == ENDING_FAILED) {
        connection_answer(request->connection, status, content_type, server_timing_line(request),
                          bytes_from(text));
        request->reply_bytes = strlen(text);
    }

    record(request, ending, status, is_socket);
    request->connection->context = NULL;
    table_remove(&deployment->deployments->requests, request->id);
    free(request);
}

void request_fail(struct request *request, int status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text = alloc_vformat(format, arguments);
    va_end(arguments);
    end(request, ENDING_FAILED, status, HTTP_TEXT, text);
    free(text);
}

void request_on_gone(struct connection *connection)
{
    end(connection->context, ENDING_CLIENT_LEFT, STATUS_CLIENT_LEFT, NULL, NULL);
}

bool request_is_starting(struct connection *connection)
{
    struct request *request = connection->context;
    struct deployment *deployment = request->deployment;
    uint32_t idle_count = 0;

    dispatch_collect(deployment);
    for (unsigned ring_index = 0; ring_index < deployment->ring_index_count; ring_index++) {
        const struct consumer *consumer = deployment->consumers[ring_index];
        idle_count +=
            consumer && replica_is_awake(consumer->replica) && !consumer_running(consumer);
    }
    return request->job.state == JOB_OFFERED && deployment->dispatch.queue.waiting <= idle_count;
}

void request_time_out(struct request *request)
{
    const struct spec_reply *reply = &request->deployment->spec->timeout_reply;
    double seconds = units_seconds(request->deployment->spec->timeout_ns);

    if (!reply->status) {
        const char *point = request->deployment->spec->timeout_ns % MS(1000) ? "" : ".0";
        request_fail(request, 408, "Request %.*s timed out after %.12g%ss.",
                     BYTES_ARGS(public_id(request)), seconds, point);
        return;
    }
    const char *mark = strstr(reply->body, SPEC_SECONDS);
    char *text = mark ? alloc_format("%.*s%g%s", (int)(mark - reply->body), reply->body, seconds,
                                     mark + strlen(SPEC_SECONDS))
                      : alloc_string(reply->body);
    end(request, ENDING_FAILED, reply->status, reply->content_type, text);
    free(text);
}

void request_lose_replica(struct request *request, const char *how)
{
    struct queue *queue = &request->deployment->dispatch.queue;
    bool was_repeated = request->job.repeated;
    bool has_started = request->consumer->status->unstarted != request->id;

    if (has_started ? queue_repeat(queue, &request->job) : queue_put_back(queue, &request->job)) {
        list_remove(&request->in_replica);
        request->consumer->request_count--;
        request->consumer = NULL;
        return;
    }
    request_fail(request, 502, "The replica of %s that was running this request %s.%s",
                 request->deployment->label, how,
                 was_repeated ? " Another had died with it before." : "");
}

/* ---- Beginning ---- */

static bool is_over_limit(const struct deployment *deployment, unsigned lane)
{
    const struct queue *queue = &deployment->dispatch.queue;

    return queue->waiting + queue->running >= deployment->spec->unfinished_max &&
           !deployment->spec->lanes[lane].is_exempt;
}

static bool is_safe_to_repeat(const struct deployment *deployment,
                              const struct connection *connection)
{
    struct bytes method = connection->parser.request.method;

    return deployment->spec->repeatable || bytes_equal(method, BYTES("GET")) ||
           bytes_equal(method, BYTES("HEAD"));
}

static bool is_probe(const struct request *request, struct bytes path)
{
    const struct spec_app *app = request->deployment->app;

    for (size_t i = 0; i < app->probe_count; i++)
        if (bytes_equal(path, bytes_from(app->probes[i].path)))
            return true;
    return request->deployment->spec->lanes[request->job.lane].is_exempt;
}

/* Returns NULL, or why the server has no room for it. */
static const char *charge(struct request *request, struct bytes path)
{
    struct dispatch *dispatch = &request->deployment->dispatch;
    const char *shortage = limits_charge(request->connection, dispatch->account);

    if (shortage && is_probe(request, path))
        return limits_charge(request->connection, dispatch->probe_account);
    return shortage;
}

void request_begin(struct deployment *deployment, struct connection *connection, struct bytes path)
{
    struct request *request = alloc_resize(NULL, sizeof *request);

    *request = (struct request){
        .job.lane = deployment_lane_for(deployment, path),
        .job.repeatable = is_safe_to_repeat(deployment, connection),
        .id = table_add(&deployment->deployments->requests, request),
        .deployment = deployment,
        .connection = connection,
    };
    list_init(&request->in_replica);
    connection->context = request;
    tick_on_traffic(&deployment->deployments->tick);

    const char *refusal = deployment_refusal(deployment);
    const struct spec_reply *overload = &deployment->spec->overload_reply;
    const char *shortage = refusal ? NULL : charge(request, path);
    if (!refusal && !shortage && !is_over_limit(deployment, request->job.lane) &&
        !dispatch_add(request))
        return;
    request->job.arrived_ns = uv_hrtime();
    connection->parser.request.keep_alive &= !shortage; /* Others need the descriptor. */
    if (refusal)
        request_fail(request, 503, "%s is unavailable: %s.", deployment->label, refusal);
    else if (shortage)
        request_fail(request, 503, "%s", shortage);
    else if (overload->status)
        end(request, ENDING_FAILED, overload->status, overload->content_type, overload->body);
    else
        request_fail(request, 503,
                     "Request dropped due to backpressure (num_queued_requests=%u, "
                     "max_queued_requests=%u).",
                     deployment->spec->waiting_max, deployment->spec->waiting_max);
}

struct request_payload request_encode(const struct request *request)
{
    static struct buffer head;
    const struct connection *connection = request->connection;
    const struct http_request *http = &connection->parser.request;
    int fd = body_fd(&http->body);
    struct wire_request fixed = {http->body.size,         request->job.arrived_ns,
                                 connection->client.port, connection->server.port,
                                 http->minor_version,     fd >= 0};

    buffer_clear(&head);
    buffer_add(&head, BYTES_OF(fixed));
    buffer_add_sized(&head, http->wants_websocket ? BYTES("WEBSOCKET") : http->method);
    buffer_add_sized(&head, http->target);
    buffer_add_sized(&head, bytes_from(connection->client.host));
    buffer_add_sized(&head, bytes_from(connection->server.host));
    buffer_add_sized(&head, buffer_bytes(&http->headers));
    return (struct request_payload){buffer_bytes(&head), buffer_bytes(&http->body.memory), fd};
}

/* ---- The reply ---- */

static void send_payload(struct request *request)
{
    struct request_payload payload = request_encode(request);
    int error = channel_send(request->consumer->channel, WIRE_REQUEST, request->id, payload.head,
                             payload.body, payload.fd);
    if (error)
        request_fail(request, 503, "The body cannot be passed on: %s.", strerror(-error));
}

static int hear_reply(struct request *request, const struct wire_frame *frame)
{
    struct bytes body = frame->payload;
    bool has_head = frame->header.flags & WIRE_HEAD, is_last = frame->header.flags & WIRE_LAST;
    const char *fault = NULL;

    if (has_head == (request->status != 0))
        return -EPROTO;
    if (has_head) {
        struct wire_reply fixed;
        struct reply_head head;
        if (!bytes_take(&body, &fixed, sizeof fixed) || !bytes_take_sized(&body, &head.headers))
            return -EPROTO;
        if (fixed.claimed_ns >= request->job.arrived_ns && fixed.claimed_ns < request->started_ns)
            request->started_ns = fixed.claimed_ns;
        head.status = fixed.status > 0 && fixed.status < 1000 ? (int)fixed.status : 0;
        head.ours = server_timing_line(request);
        fault = connection_start_reply(request->connection, &head,
                                       is_last ? body.size : REPLY_STREAMED);
        request->status = fault ? 0 : head.status;
        request->replied_ns = MS(uv_now(request->deployment->deployments->loop));
        request->job.repeatable = false;
        if (request->deployment->spec->timeout_excludes_replies)
            queue_cancel_timeout(&request->job);
        if (request->status == STREAM_WEBSOCKET_STATUS) {
            request->handshake_ns = timing_until_now(request).run_ns;
            websocket_open(request);
        }
    }
    if (!fault)
        fault = request->websocket ? websocket_send(request, body, is_last)
                                   : connection_send(request->connection, body, is_last);
    if (fault) {
        log_error("%s gave request %.*s a reply that cannot be sent: %s",
                  request->deployment->label, BYTES_ARGS(public_id(request)), fault);
        request_fail(request, 500, "Internal Server Error");
        return 0;
    }
    request->reply_bytes += body.size;
    if (is_last)
        end(request, ENDING_ANSWERED, request->status, NULL, NULL);
    else if (has_head && request->websocket)
        websocket_read(request); /* The client may not have waited for our answer. */
    return 0;
}

/* The bytes exist already, so pausing the replica would only leave them in its memory. */
static int hear_of_large_piece(struct request *request, struct bytes payload)
{
    struct connection *connection = request->connection;
    struct wire_announcement coming;

    if (!bytes_take(&payload, &coming, sizeof coming))
        return -EPROTO;
    if (bytes_equal(connection->parser.request.method, BYTES("HEAD")))
        return 0;

    uint64_t size = units_min(coming.size, CONNECTION_UNSENT_BYTES_MAX);
    bool is_repeatable = is_safe_to_repeat(request->deployment, connection) && !request->websocket;
    if (limits_expect_reply(connection, size, coming.is_last, is_repeatable)) {
        if (coming.is_last)
            dispatch_pace_replies(request, size);
        return 0;
    }

    log_warning("%s gave request %.*s a reply of %s, and there is no room to hold it for its "
                "client. Raise --memory, or set TMPDIR to a disk that has room",
                request->deployment->label, BYTES_ARGS(public_id(request)),
                units_show_bytes(size).text);
    if (connection_retract_reply(connection))
        request->status = 0;
    /* A 503 invites the client to send the request again. */
    request_fail(request, is_repeatable ? 503 : 507,
                 "The request has run, but the server has no room to hold its reply of %s.",
                 units_show_bytes(size).text);
    return 0;
}

int request_on_frame(struct request *request, const struct wire_frame *frame)
{
    switch (frame->header.type) {
    case WIRE_FETCH:
        send_payload(request);
        return 0;
    case WIRE_ANNOUNCE:
        return hear_of_large_piece(request, frame->payload);
    case WIRE_REPLY:
        return hear_reply(request, frame);
    case WIRE_CREDIT:
        return websocket_hear_credit(request, frame->payload);
    case WIRE_FAILED:
        request_fail(request, 500, "Internal Server Error");
        return 0;
    default:
        return -EPROTO;
    }
}

void request_on_flushed(struct connection *connection)
{
    struct request *request = connection->context;
    uint64_t owed_bytes = request->reply_bytes - request->credited_bytes;

    if (request->websocket)
        websocket_note_flushed(request);
    if (owed_bytes >= WIRE_WINDOW_BYTES / 4) {
        consumer_send(request->consumer, WIRE_CREDIT, request->id, BYTES_OF(owed_bytes));
        request->credited_bytes = request->reply_bytes;
    }
}
