/* Finding the user's running server, for the commands that talk to one. */
#pragma once

#include <jansson.h>

/* Returns the /status of the only server, or of the one on `port` if that is not negative. Returns
 * NULL after logging why there is no such server. */
json_t *client_find_server(double port);

/* The same for another route of that server, such as "/explain". */
json_t *client_get(double port, const char *target);
