/* How commands find a user's running servers: each has a Unix socket in one folder, which only that
 * user can enter. It is /tmp/hotdesk-UID, or $HOTDESK_RUNTIME_DIR. */
#pragma once

/* Makes the folder if need be. Returns its path, which the caller frees, or NULL after a warning.
 */
char *discovery_folder(void);

/* The same for the folder within it where `tune` has its servers, which other commands pass over.
 */
char *discovery_trials_folder(void);

/* A path for a new socket in the first, which begins with our pid and a dash. Without the folder it
 * is a bare name, which still tells this server from others. */
char *discovery_new_path(void);

/* The environment variable that gives that path to the processes that a server starts. */
#define DISCOVERY_VARIABLE "_HOTDESK_CONTROL"

#define DISCOVERY_SUFFIX ".sock"
