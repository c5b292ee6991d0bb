/* Moves a connection's reply to its socket, and keeps what must wait in memory or in its spool. */
#pragma once

#include "http/h1/connection.h"

/* Returns 0 once everything has been written, UV_EAGAIN until then, or an error. */
int output_flush(struct connection *connection);
