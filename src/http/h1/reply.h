/* Writes one reply into a buffer, framed so that the client can tell where it ends.
 *
 * The status, headers and body may come from user code. Whatever would let them end the reply
 * early or late is refused, with a description of the fault. */
#pragma once

#include "http/h1/parser.h"

struct reply_head {
    int status;
    struct bytes headers; /* Pairs. */
    struct bytes ours;    /* Further lines, each ending in CR LF, which are trusted. */
};

enum reply_framing { REPLY_NO_BODY, REPLY_LENGTH, REPLY_CHUNKED, REPLY_UNTIL_CLOSE };

struct reply {
    enum reply_framing framing;
    uint64_t remaining_bytes; /* For REPLY_LENGTH. */
    bool keep_alive;
};

#define REPLY_STREAMED UINT64_MAX

/* `body_bytes` is the size of the whole body, or REPLY_STREAMED. Returns NULL, or the fault, in
 * which case nothing was written and another reply may be started. */
const char *reply_start(struct reply *reply, struct buffer *out, const struct http_request *request,
                        const struct reply_head *head, uint64_t body_bytes);

/* Returns NULL, or the fault, in which case the connection must be cut. */
const char *reply_add(struct reply *reply, struct buffer *out, struct bytes body, bool last);
