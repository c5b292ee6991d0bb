/* What the core and its processes say to each other, over a Unix stream socket each.
 *
 * A frame is a header and a payload, in the machine's byte order: both ends are one build. Nothing
 * here uses libuv, because the keeper and the Python extension share it. docs/architecture.md lists
 * the control messages. */
#pragma once

#include "base/buffer.h"

#include <sys/types.h>

enum {
    WIRE_FD = 3, /* Where a spawned process finds its socket. */
    WIRE_PAYLOAD_BYTES_MAX = 8 << 20,
    WIRE_PIECE_BYTES = 256 << 10,  /* A reply's body travels in pieces of at most this. */
    WIRE_WINDOW_BYTES = 256 << 10, /* A stream pauses once this much of it awaits credit. */
};

enum wire_type {
    WIRE_CONTROL = 1, /* Either way: a JSON object with an "op". */

    /* To a replica. */
    WIRE_NOTIFY,    /* Look at the ring. */
    WIRE_REQUEST, /* The answer to WIRE_FETCH. */
    WIRE_CANCEL,  /* With a payload if only its client has left; see hang.h. */
    WIRE_CREDIT,  /* A uint64_t: this many bytes of the reply have reached the client's socket. */
    WIRE_MESSAGE, /* A piece of what a WebSocket's client sent. Its credit comes the other way. */

    /* From a replica. */
    WIRE_RING_CHANGED,  /* It has claimed something that changes what the others can claim. */
    WIRE_FETCH, /* It has claimed a request that was too large for the ring. */
    WIRE_REPLY,
    WIRE_FAILED, /* The app ended before its reply did, or before its threads. */
    WIRE_ENDED,  /* Follows that, and answers WIRE_CANCEL, once the call is over. */
    WIRE_ANNOUNCE, /* A `struct wire_announcement`. */
};

enum wire_flag {
    WIRE_HEAD = 1, /* The reply's payload starts with a `struct wire_reply`. */
    WIRE_LAST = 2,
};

struct wire_header {
    uint32_t size; /* Of the payload. */
    uint16_t type, flags;
    uint64_t id; /* Of a request, or 0. */
};

struct wire_frame {
    struct wire_header header;
    struct bytes payload;
};

/* How a replica must treat a request. The core sets it from the port and the handshake, and never
 * copies it from a client's bytes: only a call's body is ever unpickled. */
enum wire_kind {
    WIRE_KIND_HTTP,
    WIRE_KIND_WEBSOCKET,
    WIRE_KIND_CALL, /* From another deployment, over the calls socket. */
};

/* Followed by the method, the target, the client's host, our host and the headers, each sized;
 * then by the body, unless that is in a file, whose descriptor travels with the frame. */
struct wire_request {
    uint64_t body_bytes;
    uint64_t arrived_ns; /* When it joined the queue, by CLOCK_MONOTONIC. */
    uint16_t client_port, server_port;
    uint16_t minor_version;
    uint8_t is_in_file;
    uint8_t kind; /* An `enum wire_kind`. */
};

/* Followed by the headers, sized, and then by the first piece of the body. */
struct wire_reply {
    uint64_t claimed_ns;
    int64_t status;
};

/* So many bytes of a reply's body follow at once, in several pieces. */
struct wire_announcement {
    uint64_t size;
    uint64_t is_last;
};

/* Takes the next whole frame, which lasts until `input` is added to. Returns 1, 0 if there is none
 * yet, or -EMSGSIZE. */
int wire_next(struct buffer *input, struct wire_frame *frame);

/* One non-blocking read of at most `size` bytes. Returns how many, 0 at the end, or a negative
 * errno. A descriptor that came along is stored in `*passed_fd`, or closed if that is NULL. */
ssize_t wire_read(int fd, struct buffer *input, size_t size, int *passed_fd);

/* One non-blocking write of up to four parts. `passed_fd` is -1 or travels with the first byte. */
ssize_t wire_write(int fd, const struct bytes *parts, size_t count, int passed_fd);

/* For the other end, which can afford to block. These return 0 or a negative errno, and
 * wire_receive() reads nothing beyond its frame. wire_send() consumes `parts` as it goes, and
 * returns -EAGAIN only if told not to wait. */
int wire_receive(int fd, struct buffer *input, struct wire_frame *frame, int *passed_fd);
int wire_send(int fd, struct bytes *parts, size_t count, bool wait);
int wire_send_control(int fd, struct bytes json);
