#include "http/h1/ws.h"

#include "base/alloc.h"
#include "http/h1/frames.h"
#include "http/h1/output.h"

#define MESSAGE_BYTES_MAX MIB(16) /* From a client. */

struct ws {
    struct frame_decoder decoder;
    struct keepalive keepalive;
    char pong[FRAME_CONTROL_BYTES_MAX]; /* The payload of the last ping, while `owes_pong`. */
    size_t pong_bytes;
    bool owes_pong;
    bool is_mid_message; /* Part of an outgoing message has been sent. */
    bool is_paused;      /* The handler has stopped taking messages, so pongs go unseen. */
    bool has_timed_out;  /* Pings went unanswered, so the next message is a close. */
};

/* Returns the header's value if it occurs exactly once, and otherwise nothing. */
static struct bytes only_header(const struct http_request *request, struct bytes wanted)
{
    struct bytes headers = request->headers, name, value, found = BYTES("");
    unsigned count = 0;

    while (bytes_take_pair(&headers, &name, &value))
        if (bytes_equal(name, wanted))
            found = count++ ? BYTES("") : value;
    return found;
}

int ws_begin(struct connection *connection, const char **reason)
{
    const struct http_request *request = &connection->parser.request;
    struct bytes key = only_header(request, BYTES("sec-websocket-key"));

    if (!bytes_equal(request->method, BYTES("GET")) || request->version != 11 ||
        request->body_bytes || !bytes_equal(bytes_after(key, 22), BYTES("=="))) {
        *reason = "A WebSocket opens with an HTTP/1.1 GET that has no body, and one "
                  "Sec-WebSocket-Key of 16 bytes in base64.";
        return 400;
    }
    if (!bytes_equal(only_header(request, BYTES("sec-websocket-version")), BYTES("13"))) {
        *reason = "Use version 13 of the WebSocket protocol.";
        return 426;
    }
    connection->parser.keep_alive = false; /* If refused, close: frames may be on their way. */
    connection->ws = alloc_zeroed(1, sizeof *connection->ws);
    connection->ws->decoder.message_bytes_max = MESSAGE_BYTES_MAX;
    connection->ws->keepalive.since_ns = uv_hrtime();
    return 0;
}

/* ---- Sending ---- */

static const char *write_frame(struct connection *connection, enum frame_opcode opcode,
                               bool is_final, struct bytes payload)
{
    struct buffer *output = &connection->output;
    size_t size_before = buffer_size(output);

    if (connection->state != CONNECTION_HANDLING) /* The client has left. */
        return NULL;
    frame_add_header(output, opcode, is_final, payload.size);
    const char *error = output_send(&connection->stream, payload, opcode == FRAME_CLOSE);
    if (error)
        output->end = output->start + size_before;
    return error;
}

static void write_close(struct connection *connection, struct bytes payload)
{
    if (write_frame(connection, FRAME_CLOSE, true, payload))
        output_abort(&connection->stream);
}

/* Each piece is a frame of its own, so that control frames can go between any two. */
const char *ws_send_message(struct stream *stream, struct stream_message message)
{
    struct connection *connection = connection_of(stream);
    enum frame_opcode opcode = message.type == MESSAGE_TEXT ? FRAME_TEXT : FRAME_BINARY;

    if (message.type == MESSAGE_CLOSE) {
        if (!frame_is_close_payload(message.data))
            return "a WebSocket message is malformed";
        write_close(connection, message.data);
        return NULL;
    }
    if (connection->ws->is_mid_message)
        opcode = FRAME_CONTINUATION;
    connection->ws->is_mid_message = !message.is_last;
    return write_frame(connection, opcode, message.is_last, message.data);
}

void ws_on_flushed(struct connection *connection)
{
    struct ws *ws = connection->ws;

    if (ws->owes_pong)
        write_frame(connection, FRAME_PONG, true, (struct bytes){ws->pong, ws->pong_bytes});
    ws->owes_pong = false;
}

/* ---- Receiving ---- */

/* A client that pings and does not read must not grow our buffer, so it gets only the last pong. */
static void answer_ping(struct connection *connection, struct bytes payload)
{
    memcpy(connection->ws->pong, payload.data, payload.size);
    connection->ws->pong_bytes = payload.size;
    connection->ws->owes_pong = true;
    if (!buffer_size(&connection->writing))
        ws_on_flushed(connection);
}

bool ws_receive_message(struct stream *stream, struct stream_message *message)
{
    struct connection *connection = connection_of(stream);
    struct ws *ws = connection->ws;
    struct frame_event event;

    if (!uv_is_active(&connection->socket.handle)) /* The flush resumes reading, if it can. */
        connection_schedule_flush(connection);
    do {
        if (frame_decode(&ws->decoder, &connection->input, &event) == FRAME_NEEDS_MORE) {
            ws->is_paused = false;
            if (!ws->has_timed_out)
                return false;
            event = (struct frame_event){FRAME_CLOSE,
                                         BYTES(CLOSE_SERVER_ERROR "Pings went unanswered."), true};
        }
        if (event.opcode == FRAME_PING)
            answer_ping(connection, event.data);
    } while (event.opcode == FRAME_PING || event.opcode == FRAME_PONG);

    if (event.opcode == FRAME_CLOSE)
        write_close(connection, event.data);
    *message = (struct stream_message){(enum message_type)event.opcode, event.data, event.is_last};
    return true;
}

void ws_on_input(struct connection *connection)
{
    connection->ws->keepalive = (struct keepalive){.since_ns = uv_hrtime()};
    connection->ws->has_timed_out = false;
    connection->ws->is_paused = true; /* Until the handler has taken all of the input. */
    if (connection->stream.status == STREAM_WEBSOCKET_STATUS)
        connection->stream.events->on_message(&connection->stream);
}

void ws_keep_alive(struct connection *connection)
{
    struct ws *ws = connection->ws;

    if (connection->stream.status != STREAM_WEBSOCKET_STATUS) {
        ws->keepalive.since_ns = uv_hrtime();
        return;
    }
    bool is_blocked = ws->is_paused || buffer_size(&connection->writing);
    enum keepalive_step step = keepalive_next(&ws->keepalive, is_blocked, uv_hrtime());
    if (step == KEEPALIVE_WAIT)
        return;
    /* Give up only if output has stalled too: our pings may be queued behind unread messages. */
    if (output_has_stalled(connection) && step == KEEPALIVE_GIVE_UP) {
        ws->has_timed_out = true;
        connection->stream.events->on_message(&connection->stream);
    } else {
        write_frame(connection, FRAME_PING, true, BYTES(""));
    }
}
