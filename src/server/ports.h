/* The server's sockets. Each function logs what goes wrong, with the remedy, and returns
 * false if the server cannot go on. */
#pragma once

#include "server/server.h"

enum { PORTS_ADMIN_DEFAULT = 8265 };

/* Before the keeper starts, since processes inherit the name from it. */
void ports_name_server(struct server *server);

/* The server can do without its Unix sockets. */
void ports_open_control(struct server *server);
void ports_open_calls(struct server *server);

/* These need the spec's manifest. */
bool ports_bind_public(struct server *server); /* First. It also reads the API keys. */
bool ports_open_admin(struct server *server);
bool ports_open_agent(struct server *server);
bool ports_open_public(struct server *server);
