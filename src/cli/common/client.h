/* The HTTP client of the commands. It finds the user's server (admin/discovery.h), and sends
 * requests to its Unix socket. A reply that is not a complete 2xx is an error. */
#pragma once

#include <jansson.h>
#include <sys/types.h>

/* The --port flag, which chooses among running servers, as a row for a table of flags. */
#define CLIENT_PORT_FLAG(port)                                                                     \
    {FLAG_INTEGER, "--port", "N", &(port), "which server, if you have several", 1, 65535}

/* These GET `route` from a server, or return its socket's path. They choose the only server, or
 * the one on `port` if that is not negative. They return NULL after logging why they failed. The
 * caller frees the result. */
json_t *client_get(double port, const char *route);
char *client_find_socket(double port);

/* Returns the /status of the server `pid`, whose socket is in `folder`, or NULL if it is not up. */
json_t *client_get_status_of(const char *folder, pid_t pid);

/* Posts `body` to a route of admin/admin.h, and prints the server's log lines and warnings as
 * they come. Returns the answer, or NULL after logging the error. */
json_t *client_post(const char *socket, const char *route, json_t *body);

/* Waits until nothing listens on the socket. */
void client_await_exit(const char *socket);
