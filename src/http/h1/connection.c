#include "http/h1/connection.h"

#include "base/alloc.h"
#include "base/log.h"
#include "http/h1/limits.h"
#include "http/h1/output.h"

#include <assert.h>
#include <linux/sockios.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { READ_BYTES = 256 << 10, PIPELINED_BYTES_MAX = 64 << 10 };
enum { CROWDED_READ_BYTES = 32 << 10, CROWDED_PIPELINED_BYTES_MAX = 1 << 10 };

/* A client that closes its sending side this soon after its request may be waiting to read. */
enum { HALF_CLOSE_MS = 50 };

static bool is_upload(enum connection_state state)
{
    return state == CONNECTION_READING || state == CONNECTION_STORING;
}

static void enter(struct connection *connection, enum connection_state state)
{
    connection->group->uploading -= is_upload(connection->state);
    connection->group->uploading += is_upload(state);
    connection->state = state;
    connection->since_ms = uv_now(connection->socket.handle.loop);
}

int connection_fd(const struct connection *connection)
{
    uv_os_fd_t fd = -1;

    uv_fileno(&connection->socket.handle, &fd);
    return fd;
}

static void on_closed(uv_handle_t *handle)
{
    struct connection *connection = (struct connection *)handle;
    buffer_fini(&connection->input);
    buffer_fini(&connection->output);
    buffer_fini(&connection->writing);
    free(connection);
}

void connection_close(struct connection *connection)
{
    struct connection_group *group = connection->group;
    bool was_handling = connection->state == CONNECTION_HANDLING;

    if (connection->state == CONNECTION_CLOSED)
        return;
    enter(connection, CONNECTION_CLOSED);
    list_remove(&connection->link);
    list_remove(&connection->unsettled);
    group->count--;
    group->bodies.descriptors--;
    if (was_handling && group->handler->on_gone)
        group->handler->on_gone(connection);
    parser_fini(&connection->parser);
    spool_close(&connection->spool, &group->bodies);
    limits_forget(connection);

    /* Where only closing marks the end of a body, a reset is the only way to say "incomplete". */
    bool reset = connection->is_cut && connection->reply.framing == REPLY_UNTIL_CLOSE &&
                 connection->socket.handle.type == UV_TCP;
    if (!reset || uv_tcp_close_reset(&connection->socket.tcp, on_closed))
        uv_close(&connection->socket.handle, on_closed);
}

/* ---- Replies ---- */

const char *connection_start_reply(struct connection *connection, const struct reply_head *head,
                                   uint64_t body_bytes)
{
    assert(connection->state == CONNECTION_HANDLING);
    struct http_request *request = &connection->parser.request;
    struct buffer *output = &connection->output;
    size_t size_before = buffer_size(output);

    request->keep_alive &= !connection->group->closing && !connection->is_excess;
    connection_schedule_flush(connection);
    const char *fault = reply_start(&connection->reply, output, request, head, body_bytes);
    if (fault)
        return fault;
    if (connection->is_half_closed)
        buffer_consume(output, 1);
    connection->has_started_reply = true;
    connection->progress.before_bytes = connection->progress.sent_bytes;

    /* If its first piece finds no room, a status says so more clearly than a cut would. */
    if (body_bytes == REPLY_STREAMED && !request->wants_websocket && connection->account &&
        !connection->coming_bytes &&
        store_may_refuse(connection->group->bodies.store, connection->account))
        connection->withheld_bytes = buffer_size(output) - size_before;
    connection->withheld_ms = uv_now(connection->socket.handle.loop);
    return NULL;
}

bool connection_retract_reply(struct connection *connection)
{
    if (!connection->withheld_bytes)
        return false;
    connection->output.end -= connection->withheld_bytes;
    connection->withheld_bytes = 0;
    connection->has_started_reply = false;
    return true;
}

const char *connection_send(struct connection *connection, struct bytes body, bool last)
{
    assert(connection->state == CONNECTION_HANDLING);

    if (buffer_size(&connection->output) + spool_size(&connection->spool) + body.size >
        CONNECTION_UNSENT_BYTES_MAX)
        return "more than 2 GiB of it is waiting for the client: stream it";
    if (body.size || last)
        connection->withheld_bytes = 0;
    connection->coming_bytes = last ? 0 : units_less(connection->coming_bytes, body.size);
    const char *fault = reply_add(&connection->reply, &connection->output, body, last);
    if (last && !fault)
        enter(connection, CONNECTION_FLUSHING);
    connection_schedule_flush(connection);
    return fault;
}

void connection_cut_reply(struct connection *connection)
{
    assert(connection->state == CONNECTION_HANDLING);
    connection->is_cut = true;
    connection->withheld_bytes = connection->coming_bytes = 0;
    enter(connection, CONNECTION_FLUSHING);
    connection_schedule_flush(connection);
}

void connection_answer(struct connection *connection, int status, const char *content_type,
                       struct bytes ours, struct bytes body)
{
    struct buffer headers = {0};
    buffer_add_sized(&headers, BYTES("content-type"));
    buffer_add_sized(&headers, bytes_from(content_type));
    buffer_add_sized(&headers, BYTES("x-content-type-options"));
    buffer_add_sized(&headers, BYTES("nosniff"));

    struct reply_head head = {status, buffer_bytes(&headers), ours};
    const char *fault = connection_start_reply(connection, &head, body.size);
    assert(!fault);
    connection_send(connection, body, true);
    buffer_fini(&headers);
}

void connection_refuse(struct connection *connection, int status, const char *reason)
{
    const struct http_handler *handler = connection->group->handler;
    struct http_request *request = &connection->parser.request;

    if (!request->id.size)
        request_id_make(&request->id);
    request->keep_alive = false;
    enter(connection, CONNECTION_HANDLING);
    connection_answer(connection, status, HTTP_TEXT,
                      status == 401 ? connection->group->challenge : BYTES(""), bytes_from(reason));
    if (handler->on_refused)
        handler->on_refused(connection, status);
}

uint64_t connection_delayed_ns(const struct connection *connection)
{
    if (!buffer_size(&connection->writing))
        return MS(connection->delayed_ms);
    return MS(connection->delayed_ms + uv_now(connection->socket.handle.loop) -
              connection->writing_ms);
}

/* ---- Requests ---- */

static void advance_upload(struct connection *connection)
{
    const struct body *body = &connection->parser.request.body;

    if (!is_upload(connection->state))
        return;
    if (body->error == UV_EMFILE || body->error == UV_ENFILE) {
        connection_refuse(connection, 503,
                          "The server holds as many large bodies as `ulimit -Hn` allows.");
    } else if (body->error) {
        log_error("cannot store a request's body: %s. Set TMPDIR to a folder that has room",
                  uv_strerror(body->error));
        connection_refuse(connection, 507, "The server has no room for this body.");
    } else if (connection->state == CONNECTION_STORING && !body_is_writing(body)) {
        enter(connection, CONNECTION_HANDLING);
        connection->upload_ns = connection->began_ns ? uv_hrtime() - connection->began_ns : 0;
        connection->began_ns = 0;
        connection->group->handler->on_request(connection);
    } else if (connection->parser.has_head && connection->parser.awaits_continue) {
        connection->parser.awaits_continue = false;
        buffer_add(&connection->output, BYTES("HTTP/1.1 100 Continue\r\n\r\n"));
        connection_schedule_flush(connection);
    }
}

static const char *authorize(struct parser *parser)
{
    struct connection *connection = CONTAINER_OF(parser, struct connection, parser);
    return connection->group->authorize(connection);
}

/* Returns what is left over, which belongs to later requests. */
static struct bytes take_input(struct connection *connection, struct bytes input)
{
    struct parser *parser = &connection->parser;

    if (connection->state == CONNECTION_LINGERING) {
        connection->heard_ms = uv_now(connection->socket.handle.loop);
        return BYTES("");
    }
    if (!input.size || connection->state > CONNECTION_READING)
        return input;

    enum parser_result result = parser_feed(parser, &input);
    if (result == PARSER_REFUSED) {
        connection_refuse(connection, parser->refusal_status, parser->refusal);
        return BYTES("");
    }
    /* Some clients follow a body with a blank line, which starts no request. */
    bool has_begun = parser->lines || parser->line_bytes;
    if (result == PARSER_DONE)
        enter(connection, CONNECTION_STORING);
    else if (parser->has_head || (connection->state == CONNECTION_IDLE && has_begun))
        enter(connection, CONNECTION_READING);
    if (connection->state == CONNECTION_READING && !connection->began_ns)
        connection->began_ns = uv_hrtime();

    const char *refusal = is_upload(connection->state) ? limits_check_upload(connection) : NULL;
    if (refusal) {
        const struct body *body = &parser->request.body;
        if (body_fd(body) >= 0 && body->declared_size > body->pool->store->file_ceiling_bytes)
            connection_refuse(connection, 507, "The server has no room for a body of this size.");
        else
            connection_refuse(connection, 503, refusal);
        return BYTES("");
    }
    advance_upload(connection);
    return input;
}

static void on_allocate(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer)
{
    static char shared[READ_BYTES];
    bool is_crowded = store_is_crowded(((struct connection *)handle)->group->bodies.store);

    (void)suggested;
    *buffer = (uv_buf_t){.base = shared, .len = is_crowded ? CROWDED_READ_BYTES : sizeof shared};
}

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer);

void connection_trim(struct connection *connection)
{
    if (!buffer_size(&connection->input))
        buffer_clear(&connection->input);
    if (!buffer_size(&connection->output))
        buffer_clear(&connection->output);
}

/* Reading goes on while a request is handled, since that is how we learn that its client left. */
static void pace_reading(struct connection *connection)
{
    if (connection->state == CONNECTION_CLOSED)
        return;

    bool is_crowded = store_is_crowded(connection->group->bodies.store);
    size_t pipelined_bytes_max = is_crowded ? CROWDED_PIPELINED_BYTES_MAX : PIPELINED_BYTES_MAX;
    bool wanted = buffer_size(&connection->input) < pipelined_bytes_max &&
                  !body_is_full(&connection->parser.request.body) && !connection->is_half_closed;

    if (is_crowded)
        connection_trim(connection);
    limits_count(connection);
    if (wanted && !connection->is_reading)
        uv_read_start(&connection->socket.stream, on_allocate, on_read);
    else if (!wanted && connection->is_reading)
        uv_read_stop(&connection->socket.stream);
    connection->is_reading = wanted;
}

bool connection_was_reset(const struct connection *connection)
{
    return poll(&(struct pollfd){.fd = connection_fd(connection)}, 1, 0) > 0;
}

/* Only a write tells a half-close from a close, and every reply begins with the same byte. A reset
 * from another machine takes a while, and is found by the next check of the timeouts. */
static bool may_await_reply(struct connection *connection)
{
    const struct connection_group *group = connection->group;

    if ((connection->state != CONNECTION_STORING && connection->state != CONNECTION_HANDLING) ||
        connection->has_started_reply || connection->parser.request.wants_websocket ||
        connection->socket.handle.type != UV_TCP ||
        uv_now(connection->socket.handle.loop) - connection->since_ms > HALF_CLOSE_MS ||
        buffer_size(&connection->output) ||
        uv_try_write(&connection->socket.stream, &(uv_buf_t){.base = "H", .len = 1}, 1) != 1)
        return false;
    connection->progress.sent_bytes++;
    connection->is_half_closed = true;

    /* Whether a request that has no wait runs must not depend on who is faster. */
    return !connection_was_reset(connection) ||
           (connection->state == CONNECTION_HANDLING && group->is_starting &&
            group->is_starting(connection));
}

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer)
{
    struct connection *connection = (struct connection *)stream;

    /* The end of the input is found again, once the reply has left. */
    if (size == UV_EOF &&
        (connection->state == CONNECTION_FLUSHING || may_await_reply(connection))) {
        connection->is_reading = false;
    } else if (size < 0) {
        connection_close(connection);
    } else {
        struct bytes input = {buffer->base, (size_t)size};
        buffer_add(&connection->input, take_input(connection, input));
        if (connection->parser.request.wants_websocket &&
            connection->state == CONNECTION_HANDLING && connection->group->handler->on_input)
            connection->group->handler->on_input(connection);
        /* Or all that one turn of the loop refuses would be held until its end. */
        if (connection->state == CONNECTION_FLUSHING &&
            store_is_crowded(connection->group->bodies.store))
            connection_flush(connection);
        pace_reading(connection);
    }
}

void connection_read_now(struct connection *connection)
{
    uv_buf_t buffer;

    on_allocate(&connection->socket.handle, 0, &buffer);
    ssize_t size = recv(connection_fd(connection), buffer.base, buffer.len, MSG_DONTWAIT);
    if (size > 0)
        on_read(&connection->socket.stream, size, &buffer);
}

void connection_note_input_taken(struct connection *connection)
{
    if (!connection->is_reading)
        connection_schedule_flush(connection);
}

static void on_body_written(struct body *body)
{
    connection_schedule_flush(CONTAINER_OF(body, struct connection, parser.request.body));
}

static void after_reply(struct connection *connection)
{
    const struct http_handler *handler = connection->group->handler;
    uint64_t now_ms = uv_now(connection->socket.handle.loop);

    if (connection->was_delayed && handler->on_delivered)
        handler->on_delivered(connection, MS(now_ms - connection->since_ms));
    connection->was_delayed = connection->has_started_reply = connection->is_half_closed = false;
    connection->delayed_ms = connection->promised_bytes = connection->began_ns = 0;
    buffer_clear(&connection->output);
    parser_reset(&connection->parser);
    limits_discharge(connection);
    limits_count(connection);

    if (connection->reply.keep_alive && !connection->group->closing) {
        enter(connection, CONNECTION_IDLE);
        struct bytes pipelined = buffer_bytes(&connection->input);
        buffer_consume(&connection->input, pipelined.size - take_input(connection, pipelined).size);
    } else {
        shutdown(connection_fd(connection), SHUT_WR);
        buffer_clear(&connection->input);
        enter(connection, CONNECTION_LINGERING);
        limits_note_lingering(connection);
    }
}

void connection_flush(struct connection *connection)
{
    const struct http_handler *handler = connection->group->handler;

    advance_upload(connection);
    list_remove(&connection->unsettled);

    if (connection->state == CONNECTION_FLUSHING) { /* It is not kept for a slow progress. */
        body_clear(&connection->parser.request.body);
        connection->promised_bytes = connection->paused_bytes = 0;
    }
    int error = output_flush(connection);
    if (!error && !connection->coming_bytes)
        connection->paused_bytes = 0;
    bool has_ended = !error && connection->state == CONNECTION_FLUSHING;
    if ((error && error != UV_EAGAIN) || (has_ended && connection->is_cut)) {
        connection_close(connection);
        return;
    }
    if (has_ended)
        after_reply(connection);
    else if (!error && connection->state == CONNECTION_HANDLING && handler->on_flushed)
        handler->on_flushed(connection);
    pace_reading(connection);
}

void connection_close_if_idle(struct connection *connection)
{
    int unread_bytes = 0;

    if (connection->state != CONNECTION_IDLE)
        return;
    ioctl(connection_fd(connection), SIOCINQ, &unread_bytes);
    if (!unread_bytes)
        connection_close(connection);
}

/* ---- Accepting ---- */

static void read_address(const uv_tcp_t *tcp,
                         int (*get)(const uv_tcp_t *, struct sockaddr *, int *),
                         struct http_address *address)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } found;
    int size = sizeof found;

    if (get(tcp, &found.any, &size))
        return;
    if (found.any.sa_family == AF_INET) {
        uv_ip4_name(&found.v4, address->host, sizeof address->host);
        address->port = ntohs(found.v4.sin_port);
    } else {
        uv_ip6_name(&found.v6, address->host, sizeof address->host);
        address->port = ntohs(found.v6.sin6_port);
    }
}

/* An abstract socket has no permissions of its own. */
static bool admit_local_client(struct connection *connection)
{
    struct ucred peer;
    socklen_t size = sizeof peer;

    if (getsockopt(connection_fd(connection), SOL_SOCKET, SO_PEERCRED, &peer, &size))
        return false;
    connection->client.pid = peer.pid;
    return peer.uid == geteuid() || peer.uid == 0;
}

void connection_accept(struct connection_group *group, uv_stream_t *listener)
{
    struct connection *connection = alloc_zeroed(1, sizeof *connection);
    uv_tcp_t *tcp = &connection->socket.tcp;
    bool is_tcp = listener->type == UV_TCP;

    if (is_tcp)
        uv_tcp_init(listener->loop, tcp);
    else
        uv_pipe_init(listener->loop, &connection->socket.pipe, 0);
    connection->group = group;
    parser_init(&connection->parser, &group->bodies, on_body_written);
    connection->parser.authorize = group->authorize ? authorize : NULL;
    list_init(&connection->unsettled);
    list_init(&connection->surplus);
    list_append(&group->all, &connection->link);
    group->count++;
    group->bodies.descriptors++;
    enter(connection, CONNECTION_IDLE);
    connection->progress.moved_ms = connection->since_ms;

    if (uv_accept(listener, &connection->socket.stream) ||
        (!is_tcp && !admit_local_client(connection))) {
        connection_close(connection);
        return;
    }
    if (is_tcp) {
        uv_tcp_nodelay(tcp, 1);
        read_address(tcp, uv_tcp_getpeername, &connection->client);
        read_address(tcp, uv_tcp_getsockname, &connection->server);
    }
    pace_reading(connection);
    limits_greet(connection);
}
