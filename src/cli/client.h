/* Finding the user's running server, for the commands that talk to one. */
#pragma once

#include <jansson.h>
#include <sys/types.h>

/* Returns the /status of the only server, or of the one on `port` if that is not negative. Returns
 * NULL after logging why there is no such server. */
json_t *client_find_server(double port);

/* The same for another route of that server, such as "/explain". */
json_t *client_get(double port, const char *target);

/* The /status of the server `pid`, whose socket is in `folder`; or else NULL, which is no error. */
json_t *client_peek(const char *folder, pid_t pid);

/* Returns the path of that server's socket, for the caller to free. */
char *client_find_socket(double port);

/* Posts `order` to a route of src/server/ports/control.h, and prints the server's notes and
 * warnings as they come. Returns the answer, or NULL after logging the error. */
json_t *client_order(const char *socket, const char *route, json_t *order);

/* Returns once nothing listens there. */
void client_await_exit(const char *socket);
