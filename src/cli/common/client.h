/* Finding the user's running server, for the commands that talk to one. */
#pragma once

#include <jansson.h>
#include <sys/types.h>

/* A row of a command's flags. */
#define CLIENT_PORT_FLAG(port)                                                                     \
    {FLAG_INTEGER, "--port", "N", &(port), "which server, if you have several", 1, 65535}

/* These ask the only server, or the one on `port` if that is not negative. They return NULL after
 * logging why there is no such server. The caller frees the socket's path. */
json_t *client_get(double port, const char *route);
char *client_find_socket(double port);

/* The /status of the server `pid`, whose socket is in `folder`; or else NULL, which is no error. */
json_t *client_get_status_of(const char *folder, pid_t pid);

/* Posts `order` to a route of src/admin/control.h, and prints the server's notes and
 * warnings as they come. Returns the answer, or NULL after logging the error. */
json_t *client_post(const char *socket, const char *route, json_t *order);

/* Returns once nothing listens there. */
void client_await_exit(const char *socket);
