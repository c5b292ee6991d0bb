/* Writes one reply into a buffer, framed so that the client can tell where it ends.
 *
 * The status, headers and body may come from user code. Whatever would let them end the reply
 * early or late is refused, with a description of the error. */
#pragma once

#include "base/buffer.h"
#include "http/stream.h"

enum reply_framing { REPLY_NO_BODY, REPLY_LENGTH, REPLY_CHUNKED, REPLY_UNTIL_CLOSE };

struct reply {
    enum reply_framing framing;
    uint64_t remaining_bytes; /* For REPLY_LENGTH. */
    bool keep_alive;          /* Set it before reply_start(), which may clear it. */
};

/* Writes the head. `body_bytes` is the size of the whole body, or STREAM_SIZE_UNKNOWN. Returns
 * NULL, or an error, in which case nothing was written and another reply may be started. */
const char *reply_start(struct reply *reply, struct buffer *out, const struct http_request *request,
                        const struct reply_head *head, uint64_t body_bytes);

/* Writes a piece of the body. Returns NULL, or an error, after which the reply must be aborted. */
const char *reply_add(struct reply *reply, struct buffer *out, struct bytes body, bool last);
