/* The server's sockets. Each function logs what goes wrong, with the remedy, and returns
 * false if the server cannot go on. */
#pragma once

#include "server/server.h"

enum { PORTS_ADMIN_DEFAULT = 8265 };

/* Chooses the Unix socket's path. Call it before the supervisor starts, so children inherit it. */
void ports_name_server(struct server *server);

/* These only warn on failure, since the server can run without its Unix sockets. */
void ports_open_control(struct server *server);
void ports_open_calls(struct server *server);

/* These need the server's settings from the first manifest. */
bool ports_bind_public(struct server *server); /* Call it first. It also reads the API keys. */
bool ports_open_admin(struct server *server);
bool ports_open_agent(struct server *server);
bool ports_open_public(struct server *server);
