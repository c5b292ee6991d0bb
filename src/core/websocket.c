#include "core/websocket.h"

#include "base/alloc.h"
#include "core/consumer.h"
#include "http/h1/timeouts.h"

#include <stdlib.h>

/* Each socket has a window of its own, so this bounds them all while their replica is blocked. */
enum { UNSENT_TO_REPLICA_BYTES_MAX = 8 << 20 };

struct websocket {
    struct frame_decoder decoder;
    struct frame_pulse pulse;
    uint64_t uncredited_bytes; /* Sent to the replica. */
    bool awaits_replica;       /* Its input waits for room in the replica's channel. */
    bool app_knows_of_close;

    uint32_t unsent_bytes; /* Of the message that the replica is sending. */
    bool owes_pong;
    struct buffer pong;
};

/* ---- The handshake ---- */

/* Empty unless there is exactly one. */
static struct bytes only_header(const struct http_request *http, struct bytes wanted)
{
    struct bytes headers = buffer_bytes(&http->headers), name, value, found = BYTES("");
    unsigned count = 0;

    while (bytes_take_pair(&headers, &name, &value))
        if (bytes_equal(name, wanted))
            found = count++ ? BYTES("") : value;
    return found;
}

int websocket_refuse(struct connection *connection)
{
    struct http_request *http = &connection->parser.request;
    struct bytes key = only_header(http, BYTES("sec-websocket-key"));

    http->keep_alive = false; /* Frames may be on their way already. */
    if (!bytes_equal(http->method, BYTES("GET")) || !http->minor_version || http->body.size ||
        !bytes_equal(bytes_after(key, 22), BYTES("=="))) {
        connection_answer(connection, 400, HTTP_TEXT, BYTES(""),
                          BYTES("A WebSocket opens with an HTTP/1.1 GET that has no body, and one "
                                "Sec-WebSocket-Key of 16 bytes in base64."));
        return 400;
    }
    if (!bytes_equal(only_header(http, BYTES("sec-websocket-version")), BYTES("13"))) {
        connection_answer(connection, 426, HTTP_TEXT, BYTES("sec-websocket-version: 13\r\n"),
                          BYTES("Use version 13 of the WebSocket protocol."));
        return 426;
    }
    return 0;
}

void websocket_open(struct request *request)
{
    request->websocket = alloc_zeroed(1, sizeof *request->websocket);
    request->websocket->decoder.message_bytes_max = WEBSOCKET_MESSAGE_BYTES_MAX;
    request->websocket->pulse.since_ns = uv_hrtime();
    queue_cancel_timeout(&request->job);
}

/* ---- To the client ---- */

/* Once the last has been sent or the client has left, there is no one to write to. */
static bool can_write(const struct request *request)
{
    return request->connection->state == CONNECTION_HANDLING;
}

static const char *write_frame(struct request *request, enum frame_opcode opcode, bool is_final,
                               struct bytes payload)
{
    if (!can_write(request))
        return NULL;

    struct buffer *output = &request->connection->output;
    size_t size_before = buffer_size(output);
    frame_add_header(output, opcode, is_final, payload.size);
    const char *fault = connection_send(request->connection, payload, opcode == FRAME_CLOSE);
    if (fault)
        output->end = output->start + size_before;
    return fault;
}

static void write_close(struct request *request, struct bytes payload)
{
    if (write_frame(request, FRAME_CLOSE, true, payload))
        connection_cut_reply(request->connection);
}

/* Each piece is a fragment of its own, so that ours can go between any two. */
const char *websocket_send(struct request *request, struct bytes piece, bool is_last)
{
    struct websocket *websocket = request->websocket;
    struct websocket_prefix prefix = {FRAME_CONTINUATION, websocket->unsent_bytes};

    if (!piece.size && !is_last)
        return NULL;
    if (!websocket->unsent_bytes &&
        (!bytes_take(&piece, &prefix, sizeof prefix) ||
         (prefix.opcode != FRAME_TEXT && prefix.opcode != FRAME_BINARY && !is_last)))
        return "it is not a WebSocket message";
    if (piece.size > prefix.size || is_last != (prefix.opcode == FRAME_CLOSE) ||
        (is_last && (piece.size < prefix.size || !frame_is_close_payload(piece))))
        return "a WebSocket message is malformed";

    if (prefix.opcode) { /* The prefix earns credit, but is no byte of the reply. */
        request->reply_bytes -= sizeof prefix;
        request->credited_bytes -= sizeof prefix;
    }
    tick_on_traffic(&request->deployment->deployments->tick);
    websocket->unsent_bytes = prefix.size - (uint32_t)piece.size;
    websocket->app_knows_of_close = is_last;
    return write_frame(request, prefix.opcode, !websocket->unsent_bytes, piece);
}

void websocket_note_flushed(struct request *request)
{
    struct websocket *websocket = request->websocket;

    if (websocket->owes_pong)
        write_frame(request, FRAME_PONG, true, buffer_bytes(&websocket->pong));
    websocket->owes_pong = false;
}

static bool is_backed_up(const struct request *request)
{
    return buffer_size(&request->connection->writing);
}

/* A client that pings and does not read must not grow our buffer, so it gets only the last pong. */
static void answer_ping(struct request *request, struct bytes payload)
{
    struct websocket *websocket = request->websocket;

    buffer_clear(&websocket->pong);
    buffer_add(&websocket->pong, payload);
    websocket->owes_pong = true;
    if (!is_backed_up(request))
        websocket_note_flushed(request);
}

/* ---- To the replica ---- */

static void pass_on(struct request *request, enum frame_opcode opcode, bool is_last,
                    struct bytes piece)
{
    uint8_t first = (uint8_t)(opcode | (is_last ? WEBSOCKET_LAST : 0));

    tick_on_traffic(&request->deployment->deployments->tick);
    request->websocket->uncredited_bytes += sizeof first + piece.size;
    request->websocket->app_knows_of_close |= opcode == FRAME_CLOSE;
    channel_send(request->consumer->channel, WIRE_MESSAGE, request->id, BYTES_OF(first), piece, -1);
}

static void close_both_ends(struct request *request, enum frame_close_code code,
                            struct bytes reason)
{
    struct buffer payload = {0};
    uint8_t digits[] = {(uint8_t)(code >> 8), (uint8_t)code};

    buffer_add(&payload, BYTES_OF(digits));
    buffer_add(&payload, reason);
    write_close(request, buffer_bytes(&payload));
    pass_on(request, FRAME_CLOSE, true, buffer_bytes(&payload));
    buffer_fini(&payload);
}

/* Returns whether the socket is still open. What it leaves unread soon stops the reading. */
static bool decode(struct request *request, uint64_t window_bytes)
{
    struct websocket *websocket = request->websocket;
    struct frame_event event;

    while (websocket->uncredited_bytes < window_bytes && !websocket->app_knows_of_close) {
        websocket->awaits_replica =
            window_bytes != UINT64_MAX &&
            buffer_size(&request->consumer->channel->output) > UNSENT_TO_REPLICA_BYTES_MAX;
        if (websocket->awaits_replica)
            break;
        enum frame_result result =
            frame_decode(&websocket->decoder, &request->connection->input, &event);
        if (result == FRAME_NEEDS_MORE)
            break;
        if (result == FRAME_FAULT)
            close_both_ends(request, event.fault, event.data);
        else if (event.opcode == FRAME_PING)
            answer_ping(request, event.data);
        else if (event.opcode != FRAME_PONG)
            pass_on(request, event.opcode, event.is_last, event.data);
        if (result == FRAME_DECODED && event.opcode == FRAME_CLOSE)
            write_close(request, event.data);
    }
    return !websocket->app_knows_of_close;
}

void websocket_read(struct request *request)
{
    request->websocket->pulse = (struct frame_pulse){.since_ns = uv_hrtime()};
    if (decode(request, WIRE_WINDOW_BYTES))
        connection_note_input_taken(request->connection);
    else
        request_on_gone(request->connection);
}

int websocket_hear_credit(struct request *request, struct bytes payload)
{
    uint64_t credit_bytes;

    if (!request->websocket || !bytes_take(&payload, &credit_bytes, sizeof credit_bytes) ||
        credit_bytes > request->websocket->uncredited_bytes)
        return -EPROTO;
    request->websocket->uncredited_bytes -= credit_bytes;
    websocket_read(request);
    return 0;
}

/* ---- Ending ---- */

static void send_away(struct request *request)
{
    if (request->connection->group->closing && request->deployment->spec->cuts_streams)
        close_both_ends(request, CLOSE_GOING_AWAY, BYTES("The server is stopping."));
    else
        close_both_ends(request, CLOSE_RESTART, BYTES("The replica is leaving. Connect again."));
}

void websocket_tick(struct request *request, uint64_t now_ns)
{
    struct websocket *websocket = request->websocket;
    bool is_excused = websocket->uncredited_bytes >= WIRE_WINDOW_BYTES ||
                      websocket->awaits_replica || is_backed_up(request);
    enum frame_pulse_step step = frame_pulse_next(&websocket->pulse, is_excused, now_ns);

    /* Our pings may lie behind messages that the client is still reading. */
    if (step != PULSE_WAIT && !timeouts_reader_has_stopped(request->connection))
        step = PULSE_PING;
    if (websocket->awaits_replica && decode(request, WIRE_WINDOW_BYTES))
        connection_note_input_taken(request->connection);
    if (websocket->app_knows_of_close) {
        request_on_gone(request->connection);
        return;
    }

    if (now_ns >= request->deployment->deadline_ns)
        send_away(request);
    else if (step == PULSE_GIVE_UP)
        close_both_ends(request, CLOSE_SERVER_ERROR, BYTES("Pings went unanswered."));
    else if (step == PULSE_PING)
        write_frame(request, FRAME_PING, true, BYTES(""));
    if (websocket->app_knows_of_close)
        request_on_gone(request->connection);
}

void websocket_end(struct request *request, int status)
{
    struct websocket *websocket = request->websocket;

    if (!can_write(request))
        decode(request, UINT64_MAX); /* What a client sent before it left still counts. */
    else if (status == 503)
        send_away(request);
    else
        close_both_ends(request, CLOSE_SERVER_ERROR,
                        status == 502 ? BYTES("The replica was lost.") : BYTES("Server error."));
    buffer_fini(&websocket->pong);
    free(websocket);
    request->websocket = NULL;
}
