/* Relays a WebSocket's messages between its stream and its replica, with credit in each direction.
 *
 * A WebSocket is a request of WIRE_KIND_WEBSOCKET whose reply has the status 101. It waits in the
 * queue, holds a slot and ends as any request does. On the wire:
 *
 *   to the replica    Each WIRE_MESSAGE is one byte, the `enum message_type` with WEBSOCKET_LAST on
 *                     a message's last piece, and then the piece. The replica grants WIRE_CREDIT.
 *   from the replica  The reply's body is messages, each a `struct websocket_prefix` and the
 *                     payload, and each at the start of a WIRE_REPLY. The last is a close.
 *
 * _websocket.py, in python/hotdesk/worker/replica, is the other end. */
#pragma once

#include "http/stream.h"

struct request;

enum { WEBSOCKET_LAST = 0x80 };

struct websocket_prefix {
    uint32_t type, size;
};

/* The state of one WebSocket. It is zeroed until the app accepts the handshake. */
struct websocket {
    uint64_t handshake_ns;            /* How long the app took to accept. */
    uint64_t uncredited_bytes;        /* Sent to the replica, which has yet to grant credit. */
    struct websocket_prefix outgoing; /* The replica's current message, with its unsent size. */
    bool is_closed;                   /* The app has sent a close, or been sent one. */
};

/* Relays a piece of the reply's body, and takes any prefix off it. Returns NULL, or the error. */
const char *websocket_send(struct request *request, struct bytes *piece, bool is_last);

/* Each of these relays the client's messages as far as credit allows, and may end the request. */
void websocket_on_message(struct stream *stream);
int websocket_on_credit(struct request *request, struct bytes payload); /* 0 or -EPROTO. */
void websocket_tick(struct request *request, uint64_t now_ns);          /* Every second or so. */

/* Closes whichever end is still open, as the request ends with this HTTP status. */
void websocket_end(struct request *request, int status, bool has_client_left);
