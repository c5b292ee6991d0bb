/* Parses one HTTP/1 reply, for every command that talks to a server. It does no I/O.
 *
 * A request has succeeded only if its reply is complete and has a 2xx status. Zero the struct
 * before its first use. It can then be started again for each request. */
#pragma once

#include "base/buffer.h"

#include <llhttp.h>

enum { REPLY_ERROR_BYTES_MAX = 300 }; /* The most that is kept of an error reply's body. */

struct reply_reader {
    llhttp_t parser;
    int status; /* 0 until the head has arrived. */
    bool is_complete, keeps_alive;
    struct buffer body;

    bool is_for_head;      /* The method was HEAD, so no body follows. */
    size_t body_bytes_max; /* The most that is kept of a successful reply's body. */
};

void reply_reader_start(struct reply_reader *reader, const char *method, size_t body_bytes_max);

/* Parses the next bytes; none means that the connection has closed. Returns NULL, or why the reply
 * will never be complete. */
const char *reply_reader_feed(struct reply_reader *reader, struct bytes bytes);

static inline bool reply_reader_is_2xx(const struct reply_reader *reader)
{
    return reader->status / 100 == 2;
}

/* Returns "status 503: BODY", escaped for a terminal. The caller frees it. */
char *reply_reader_describe(const struct reply_reader *reader);
