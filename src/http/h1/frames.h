/* WebSocket frames (RFC 6455), with no extension. Pure: bytes and the time in, events out.
 *
 * The decoder gives a message in pieces, as its bytes arrive, and so holds none of it. Text has
 * been checked up to the end of each piece, though a piece may end inside a character. */
#pragma once

#include "base/buffer.h"
#include "base/units.h"
#include "base/utf8.h"
#include "http/stream.h"

enum { FRAME_CONTROL_BYTES_MAX = 125, FRAME_UNANSWERED_MAX = 2 };

#define FRAME_PING_AFTER_NS SECONDS(20)

enum frame_opcode {
    FRAME_CONTINUATION = 0,
    FRAME_TEXT = 1,
    FRAME_BINARY = 2,
    FRAME_CLOSE = 8,
    FRAME_PING = 9,
    FRAME_PONG = 10,
};

/* The state of decoding one client's frames. Set `message_bytes_max`, and zero the rest. */
struct frame_decoder {
    uint64_t message_bytes_max, message_bytes;
    enum frame_opcode message; /* FRAME_CONTINUATION between messages. */
    struct utf8 text;
    bool is_in_frame, is_final;
    uint64_t left_bytes; /* What remains of this frame. */
    uint8_t mask[4];     /* Rotated, so that mask[0] is for the next payload byte. */
};

enum frame_result { FRAME_NEEDS_MORE, FRAME_DECODED, FRAME_FAULT };

struct frame_event {
    enum frame_opcode opcode; /* The whole message's, so never FRAME_CONTINUATION. */
    struct bytes data;        /* Lasts until `input` is added to. */
    bool is_last;
};

/* Consumes a client's bytes up to one event, unmasking them in place. For FRAME_FAULT the event is
 * the close that should be sent; decode no further. */
enum frame_result frame_decode(struct frame_decoder *decoder, struct buffer *input,
                               struct frame_event *event);

/* Writes the header of a server's frame. The caller adds the payload. */
void frame_add_header(struct buffer *out, enum frame_opcode opcode, bool is_final, uint64_t size);

/* Returns whether `payload` is empty, or a code that may be sent and a reason in UTF-8. */
bool frame_is_close_payload(struct bytes payload);

/* Uses pings to tell a quiet client from one that has vanished. Reset it on any input. */
struct keepalive {
    uint64_t since_ns;
    unsigned unanswered; /* Pings with no answer, in a row. */
};

enum keepalive_step { KEEPALIVE_WAIT, KEEPALIVE_PING, KEEPALIVE_GIVE_UP };

/* Returns whether to wait, ping or give up. While `is_blocked`, no pong could reach us, so it never
 * gives up. It still pings, to find a peer that has reset. */
enum keepalive_step keepalive_next(struct keepalive *keepalive, bool is_blocked, uint64_t now_ns);
