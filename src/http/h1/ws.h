/* A WebSocket on an HTTP/1 connection: the handshake, messages as frames, pings and closes. */
#pragma once

#include "http/h1/connection.h"

/* Checks the request's handshake. Returns 0, or a status to refuse it with and its `reason`.
 * On success it allocates `connection->ws`, which the connection frees. */
int ws_begin(struct connection *connection, const char **reason);

/* These are functions of `struct stream_carrier`. */
const char *ws_send_message(struct stream *stream, struct stream_message message);
bool ws_receive_message(struct stream *stream, struct stream_message *message);

/* These need `connection->ws`, and the state HANDLING. */
void ws_on_input(struct connection *connection);
void ws_on_flushed(struct connection *connection);
void ws_keep_alive(struct connection *connection); /* Call it every second or so. */
