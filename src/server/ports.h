/* The server's sockets. Each function logs what goes wrong, with the remedy, and returns
 * false if the server cannot go on. */
#pragma once

#include "server/server.h"

/* Opens the control socket and the socket for calls. The server can run without them. */
void ports_open_unix(struct server *server);

/* Reads the API keys, binds the public port, and opens the admin and agent ports. It needs the
 * server's settings from the first manifest. */
bool ports_bind(struct server *server);

/* Starts to accept clients on the public port, unless it does already. */
bool ports_open_public(struct server *server);
