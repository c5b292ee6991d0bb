/* Buffers a connection's reply, and writes it to the socket.
 *
 * Bytes are added to `output`. What the socket cannot take moves to the `spool` file if it is
 * large, and to `writing` while libuv writes it. They leave as `writing`, `spool`, `output`.
 *
 * The spool is written and read on the loop, through the page cache. A replica sends a whole reply
 * without pause, so a write on a thread would let the reply pile up in memory meanwhile. */
#pragma once

#include "http/h1/connection.h"

/* These are functions of `struct stream_carrier`. */
const char *output_start_reply(struct stream *stream, const struct reply_head *head,
                               uint64_t body_bytes);
const char *output_send(struct stream *stream, struct bytes body, bool is_last);
bool output_reserve(struct stream *stream, uint64_t size, bool is_last, bool is_repeatable);
void output_abort(struct stream *stream);
uint64_t output_delayed_ns(const struct stream *stream);

/* Returns 0 once everything has been written, UV_EAGAIN until then, or an error. */
int output_flush(struct connection *connection);

/* Closes the file that buffers the reply for a slow client, if it is open. */
void output_close_spool(struct connection *connection);

/* Returns whether the client has read nothing for too long. It makes system calls. */
bool output_has_stalled(struct connection *connection);
