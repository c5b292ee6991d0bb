/* The read-only routes of the admin port and of the Unix socket. */
#pragma once

#include "http/connection.h"

/* Its listeners' owner is the `struct server`. */
extern const struct http_handler admin_handler;
