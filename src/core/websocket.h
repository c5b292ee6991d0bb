/* A WebSocket is a request whose reply has the status 101, and streams both ways.
 *
 * It waits in the queue, holds a slot and ends as any request does. The core frames, checks text,
 * and answers pings and closes; the replica sees only messages:
 *
 *   to it     The method is "WEBSOCKET". Each WIRE_MESSAGE is one byte, the opcode with
 *             WEBSOCKET_LAST on a message's last piece, and then the piece. It grants WIRE_CREDIT.
 *   from it   The reply's body is messages, each a `struct websocket_prefix` and the payload, and
 *             each at the start of a WIRE_REPLY. The last is a close.
 *
 * python/hotdesk/worker/replica/_websocket.py is the other end. */
#pragma once

#include "core/request.h"
#include "http/h1/frames.h"

#define WEBSOCKET_MESSAGE_BYTES_MAX MIB(16) /* From a client. */

enum { STREAM_WEBSOCKET_STATUS = 101, WEBSOCKET_LAST = 0x80 };

struct websocket_prefix {
    uint32_t opcode, size;
};

/* If the handshake is unsound, answers it and returns the status. Otherwise returns 0. */
int websocket_refuse(struct connection *connection);

/* The app has accepted, and the reply's head is written. */
void websocket_open(struct request *request);

/* Passes on a piece of the reply's body. Returns NULL, or the fault. */
const char *websocket_send(struct request *request, struct bytes piece, bool is_last);

/* Each of these may end the request. */
void websocket_read(struct request *request);
int websocket_hear_credit(struct request *request, struct bytes payload); /* 0 or -EPROTO. */
void websocket_tick(struct request *request, uint64_t now_ns);            /* Every second or so. */

void websocket_note_flushed(struct request *request);

/* The request is ending, with this HTTP status. Tells whichever end has yet to hear. */
void websocket_end(struct request *request, int status);
