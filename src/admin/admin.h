/* The read-only routes of the admin port and of the Unix socket.
 *
 * Any web page can point a name of its own at 127.0.0.1 and so read a port there. On loopback, a
 * request must therefore name this machine as its Host. */
#pragma once

#include "http/h1/listener.h"

/* Its listeners' owner is the `struct server`. */
extern const struct http_handler admin_handler;

/* All but its health probe, and on loopback its metrics, need one of the server's keys. */
void admin_require_key(struct listener *listener);
