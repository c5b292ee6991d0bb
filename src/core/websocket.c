#include "core/websocket.h"

#include "core/consumer.h"
#include "core/request.h"

/* Limits the bytes queued for a blocked replica over all its WebSockets; credit limits just one. */
enum { UNSENT_TO_REPLICA_BYTES_MAX = 8 << 20 };

const char *websocket_send(struct request *request, struct bytes *piece, bool is_last)
{
    struct websocket_prefix *outgoing = &request->websocket.outgoing;

    if (!piece->size && !is_last)
        return NULL;
    if (!outgoing->size &&
        (!bytes_take(piece, outgoing, sizeof *outgoing) ||
         (outgoing->type != MESSAGE_TEXT && outgoing->type != MESSAGE_BINARY && !is_last)))
        return "it is not a WebSocket message";
    if (piece->size > outgoing->size || is_last != (outgoing->type == MESSAGE_CLOSE) ||
        (is_last && piece->size < outgoing->size))
        return "a WebSocket message is malformed";

    tick_on_traffic(&request->deployment->deployments->tick);
    outgoing->size -= (uint32_t)piece->size;
    struct stream_message message = {(enum message_type)outgoing->type, *piece, !outgoing->size};
    const char *error = request->stream->carrier->send_message(request->stream, message);
    request->websocket.is_closed = is_last && !error;
    return error;
}

static void send_to_replica(struct request *request, struct stream_message message)
{
    uint8_t first = (uint8_t)(message.type | (message.is_last ? WEBSOCKET_LAST : 0));

    tick_on_traffic(&request->deployment->deployments->tick);
    request->websocket.uncredited_bytes += sizeof first + message.data.size;
    request->websocket.is_closed |= message.type == MESSAGE_CLOSE;
    channel_send(request->consumer->channel, WIRE_MESSAGE, request->id, BYTES_OF(first),
                 message.data, -1);
}

static bool replica_has_room(const struct request *request)
{
    return request->websocket.uncredited_bytes < WIRE_WINDOW_BYTES &&
           buffer_size(&request->consumer->channel->output) <= UNSENT_TO_REPLICA_BYTES_MAX;
}

static void relay_to_replica(struct request *request, bool ignores_credit)
{
    struct stream_message message;

    while (!request->websocket.is_closed && (ignores_credit || replica_has_room(request)) &&
           request->stream->carrier->receive_message(request->stream, &message))
        send_to_replica(request, message);
}

void websocket_on_message(struct stream *stream)
{
    struct request *request = stream->context;

    relay_to_replica(request, false);
    if (request->websocket.is_closed)
        request_on_gone(stream);
}

int websocket_on_credit(struct request *request, struct bytes payload)
{
    uint64_t credit_bytes;

    if (!request_is_websocket(request) ||
        !bytes_take(&payload, &credit_bytes, sizeof credit_bytes) ||
        credit_bytes > request->websocket.uncredited_bytes)
        return -EPROTO;
    request->websocket.uncredited_bytes -= credit_bytes;
    websocket_on_message(request->stream);
    return 0;
}

static void close_both_ends(struct request *request, const char *payload)
{
    struct stream_message message = {MESSAGE_CLOSE, bytes_from(payload), true};

    request->stream->carrier->send_message(request->stream, message);
    send_to_replica(request, message);
}

static void close_for_drain(struct request *request)
{
    if (request->stream->is_draining && request->deployment->spec->cuts_streams)
        close_both_ends(request, CLOSE_GOING_AWAY "The server is stopping.");
    else
        close_both_ends(request, CLOSE_SERVICE_RESTART "The replica is leaving. Connect again.");
}

void websocket_tick(struct request *request, uint64_t now_ns)
{
    relay_to_replica(request, false); /* No event says when the replica's channel has room again. */
    if (!request->websocket.is_closed && now_ns >= request->deployment->deadline_ns)
        close_for_drain(request);
    if (request->websocket.is_closed)
        request_on_gone(request->stream);
}

void websocket_end(struct request *request, int status, bool has_client_left)
{
    if (has_client_left || request->websocket.is_closed)
        relay_to_replica(request, true); /* Deliver what the client sent before it left. */
    else if (status == 503)
        close_for_drain(request);
    else
        close_both_ends(request, status == 502 ? CLOSE_SERVER_ERROR "The replica was lost."
                                               : CLOSE_SERVER_ERROR "Server error.");
}
