/* How commands find a user's running servers: each has a Unix socket in one folder, which only that
 * user can enter. It is /tmp/hotdesk-UID, or $HOTDESK_RUNTIME_DIR. */
#pragma once

#include <stdbool.h>

/* Makes the folder of control sockets, or its subfolder for `hotdesk tune`'s servers, which other
 * commands skip. Returns the path for the caller to free, or NULL after a warning. */
char *discovery_folder(bool is_for_trials);

/* Returns a path for a new socket, whose name begins with our pid and a dash. If there is no usable
 * folder it returns the bare name, which still identifies this server. */
char *discovery_new_path(void);

#define DISCOVERY_VARIABLE "_HOTDESK_CONTROL" /* Tells child processes the socket's path. */
#define DISCOVERY_SUFFIX ".sock"
