#include "http/connection.h"

#include "base/alloc.h"
#include "base/log.h"

#include <assert.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { READ_BYTES = 256 << 10, PIPELINED_BYTES_MAX = 64 << 10 };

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

static void unsettle(struct connection *connection)
{
    list_append_once(&connection->group->unsettled, &connection->unsettled);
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

    request->keep_alive &= !connection->group->closing;
    unsettle(connection);
    return reply_start(&connection->reply, &connection->output, request, head, body_bytes);
}

const char *connection_send(struct connection *connection, struct bytes body, bool last)
{
    assert(connection->state == CONNECTION_HANDLING);

    if (buffer_size(&connection->output) + body.size > CONNECTION_UNSENT_BYTES_MAX)
        return "more than 2 GiB of it is waiting for the client: stream it";
    const char *fault = reply_add(&connection->reply, &connection->output, body, last);
    if (last && !fault)
        enter(connection, CONNECTION_FLUSHING);
    unsettle(connection);
    return fault;
}

void connection_cut_reply(struct connection *connection)
{
    assert(connection->state == CONNECTION_HANDLING);
    connection->is_cut = true;
    enter(connection, CONNECTION_FLUSHING);
    unsettle(connection);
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

/* Answers a request that cannot be read to its end, after which no other can be found. */
static void refuse(struct connection *connection, int status, const char *reason)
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

static void on_written(uv_write_t *write, int error)
{
    struct connection *connection = CONTAINER_OF(write, struct connection, write);

    connection->delayed_ms += uv_now(connection->socket.handle.loop) - connection->writing_ms;
    buffer_clear(&connection->writing);
    if (error)
        connection_close(connection);
    else if (connection->state != CONNECTION_CLOSED)
        unsettle(connection);
}

static uv_buf_t as_uv(const struct buffer *buffer)
{
    struct bytes bytes = buffer_bytes(buffer);
    return (uv_buf_t){.base = (char *)bytes.data, .len = bytes.size};
}

/* Returns 0 once everything has been written, UV_EAGAIN until then, or an error. */
static int flush(struct connection *connection)
{
    if (buffer_size(&connection->writing))
        return UV_EAGAIN;
    if (!buffer_size(&connection->output))
        return 0;

    uv_buf_t piece = as_uv(&connection->output);
    int written = uv_try_write(&connection->socket.stream, &piece, 1);
    if (written < 0 && written != UV_EAGAIN)
        return written;
    buffer_consume(&connection->output, written < 0 ? 0 : (size_t)written);
    if (!buffer_size(&connection->output))
        return 0;

    buffer_swap(&connection->output, &connection->writing);
    connection->was_delayed = true;
    connection->moved_ms = connection->writing_ms = uv_now(connection->socket.handle.loop);
    piece = as_uv(&connection->writing);
    int error = uv_write(&connection->write, &connection->socket.stream, &piece, 1, on_written);
    return error ? error : UV_EAGAIN;
}

/* ---- Requests ---- */

static void advance_upload(struct connection *connection)
{
    const struct body *body = &connection->parser.request.body;

    if (!is_upload(connection->state))
        return;
    if (body->error == UV_EMFILE || body->error == UV_ENFILE) {
        refuse(connection, 503, "The server holds as many large bodies as `ulimit -Hn` allows.");
    } else if (body->error) {
        log_error("cannot store a request's body: %s. Set TMPDIR to a folder that has room",
                  uv_strerror(body->error));
        refuse(connection, 507, "The server has no room for this body.");
    } else if (connection->state == CONNECTION_STORING && !body_is_writing(body)) {
        enter(connection, CONNECTION_HANDLING);
        connection->upload_ns = connection->began_ns ? uv_hrtime() - connection->began_ns : 0;
        connection->began_ns = 0;
        connection->group->handler->on_request(connection);
    } else if (connection->parser.has_head && connection->parser.awaits_continue) {
        connection->parser.awaits_continue = false;
        buffer_add(&connection->output, BYTES("HTTP/1.1 100 Continue\r\n\r\n"));
        unsettle(connection);
    }
}

static const char *screen(struct parser *parser)
{
    struct connection *connection = CONTAINER_OF(parser, struct connection, parser);
    return connection->group->screen(connection);
}

/* Returns what is left over, which belongs to later requests. */
static struct bytes take_input(struct connection *connection, struct bytes input)
{
    struct parser *parser = &connection->parser;

    if (connection->state == CONNECTION_LINGERING)
        return BYTES("");
    if (!input.size || connection->state > CONNECTION_READING)
        return input;

    enum parser_result result = parser_feed(parser, &input);
    if (result == PARSER_REFUSED) {
        refuse(connection, parser->refusal_status, parser->refusal);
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
    advance_upload(connection);
    return input;
}

static void on_allocate(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer)
{
    static char shared[READ_BYTES];
    (void)handle, (void)suggested;
    *buffer = (uv_buf_t){.base = shared, .len = sizeof shared};
}

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer);

/* Reading goes on while a request is handled, since that is how we learn that its client left. */
static void pace_reading(struct connection *connection)
{
    bool wanted = buffer_size(&connection->input) < PIPELINED_BYTES_MAX &&
                  !body_is_full(&connection->parser.request.body);

    if (wanted && !connection->is_reading)
        uv_read_start(&connection->socket.stream, on_allocate, on_read);
    else if (!wanted && connection->is_reading)
        uv_read_stop(&connection->socket.stream);
    connection->is_reading = wanted;
}

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer)
{
    struct connection *connection = (struct connection *)stream;

    if (size == UV_EOF && connection->state == CONNECTION_FLUSHING) {
        connection->reply.keep_alive = false; /* It may still be reading its answer. */
        connection->is_reading = false;
    } else if (size < 0) {
        connection_close(connection);
    } else {
        struct bytes input = {buffer->base, (size_t)size};
        buffer_add(&connection->input, take_input(connection, input));
        if (connection->parser.request.wants_websocket &&
            connection->state == CONNECTION_HANDLING && connection->group->handler->on_input)
            connection->group->handler->on_input(connection);
        pace_reading(connection);
    }
}

void connection_note_input_taken(struct connection *connection)
{
    if (!connection->is_reading)
        unsettle(connection);
}

static void on_body_written(struct body *body)
{
    unsettle(CONTAINER_OF(body, struct connection, parser.request.body));
}

static void after_reply(struct connection *connection)
{
    const struct http_handler *handler = connection->group->handler;
    uint64_t now_ms = uv_now(connection->socket.handle.loop);

    if (connection->was_delayed && handler->on_delivered)
        handler->on_delivered(connection, MS(now_ms - connection->since_ms));
    connection->was_delayed = false;
    connection->delayed_ms = 0;
    buffer_clear(&connection->output);
    parser_reset(&connection->parser);

    if (connection->reply.keep_alive && !connection->group->closing) {
        enter(connection, CONNECTION_IDLE);
        struct bytes pipelined = buffer_bytes(&connection->input);
        buffer_consume(&connection->input, pipelined.size - take_input(connection, pipelined).size);
    } else {
        uv_os_fd_t fd;
        if (!uv_fileno(&connection->socket.handle, &fd))
            shutdown(fd, SHUT_WR);
        buffer_clear(&connection->input);
        enter(connection, CONNECTION_LINGERING);
    }
}

void connection_settle(struct connection *connection)
{
    const struct http_handler *handler = connection->group->handler;

    advance_upload(connection);
    list_remove(&connection->unsettled);

    int error = flush(connection);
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

/* ---- Timeouts ---- */

static size_t ask_socket(struct connection *connection, unsigned long question)
{
    uv_os_fd_t fd;
    int bytes = 0;
    if (!uv_fileno(&connection->socket.handle, &fd))
        ioctl(fd, question, &bytes);
    return (size_t)bytes;
}

/* The kernel's share counts, since a slow reader can take minutes to make room in it. */
static bool reader_has_stalled(struct connection *connection, uint64_t now_ms)
{
    size_t backlog_bytes = uv_stream_get_write_queue_size(&connection->socket.stream) +
                           ask_socket(connection, SIOCOUTQ);
    if (backlog_bytes != connection->backlog_bytes)
        connection->moved_ms = now_ms;
    connection->backlog_bytes = backlog_bytes;
    return MS(now_ms - connection->moved_ms) > CONNECTION_STALL_TIMEOUT_NS;
}

uint64_t connection_stalled_ns(const struct connection *connection)
{
    uint64_t now_ms = uv_now(connection->socket.handle.loop);
    return buffer_size(&connection->writing) ? MS(now_ms - connection->moved_ms) : 0;
}

uint64_t connection_delayed_ns(const struct connection *connection)
{
    if (!buffer_size(&connection->writing))
        return MS(connection->delayed_ms);
    return MS(connection->delayed_ms + uv_now(connection->socket.handle.loop) -
              connection->writing_ms);
}

void connection_check_timeouts(struct connection *connection)
{
    uint64_t now_ms = uv_now(connection->socket.handle.loop);
    uint64_t waited_ns = MS(now_ms - connection->since_ms);

    /* Or a quiet stream would keep the room of its largest piece. */
    if (!buffer_size(&connection->input))
        buffer_clear(&connection->input);
    if (!buffer_size(&connection->output))
        buffer_clear(&connection->output);
    switch (connection->state) {
    case CONNECTION_IDLE:
        if (waited_ns > units_max(connection->group->keep_alive_ns, SECONDS(1)))
            connection_close(connection);
        break;
    case CONNECTION_READING:
        if (!connection->parser.has_head && waited_ns > CONNECTION_HEAD_TIMEOUT_NS)
            refuse(connection, 408, "The request's headers did not arrive within 30 s.");
        else if (waited_ns > CONNECTION_STALL_TIMEOUT_NS)
            refuse(connection, 408, "No more of the request's body arrived for 60 s.");
        break;
    case CONNECTION_HANDLING:
    case CONNECTION_FLUSHING:
        if (buffer_size(&connection->writing) && reader_has_stalled(connection, now_ms)) {
            connection->is_cut = true;
            connection_close(connection);
        }
        break;
    case CONNECTION_LINGERING:
        if (waited_ns > (connection->group->closing ? 0 : CONNECTION_LINGER_NS))
            connection_close(connection);
        break;
    case CONNECTION_STORING:
    case CONNECTION_CLOSED:
        break;
    }
}

void connection_close_if_idle(struct connection *connection)
{
    if (connection->state == CONNECTION_IDLE && !ask_socket(connection, SIOCINQ))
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
    uv_os_fd_t fd;

    if (uv_fileno(&connection->socket.handle, &fd) ||
        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size))
        return false;
    connection->client.pid = peer.pid;
    return peer.uid == geteuid() || peer.uid == 0;
}

void connection_accept(struct connection_group *group, uv_stream_t *listener)
{
    struct connection *connection = alloc_zeroed(1, sizeof *connection);
    uv_tcp_t *tcp = &connection->socket.tcp;
    bool is_tcp = listener->type == UV_TCP;
    bool is_excess = group->bodies.descriptors >= group->count_max;

    if (is_tcp)
        uv_tcp_init(listener->loop, tcp);
    else
        uv_pipe_init(listener->loop, &connection->socket.pipe, 0);
    connection->group = group;
    parser_init(&connection->parser, &group->bodies, on_body_written);
    connection->parser.screen = group->screen ? screen : NULL;
    list_init(&connection->unsettled);
    list_append(&group->all, &connection->link);
    group->count++;
    group->bodies.descriptors++;
    enter(connection, CONNECTION_IDLE);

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
    if (is_excess)
        refuse(connection, 503, group->when_full);
    pace_reading(connection);
}
