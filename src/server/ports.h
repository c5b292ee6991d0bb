/* The server's three sockets. Each function logs what goes wrong, with the remedy, and returns
 * false if the server cannot go on. */
#pragma once

#include "server/server.h"

enum { PORTS_ADMIN_DEFAULT = 8265 };

/* The server can do without its Unix socket. */
void ports_open_control(struct server *server);

/* These need the spec's outline. */
bool ports_open_admin(struct server *server);

bool ports_bind_public(struct server *server);
bool ports_open_public(struct server *server);
