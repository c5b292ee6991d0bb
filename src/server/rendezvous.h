/* How commands find a user's running servers: each has a Unix socket in one folder, which only that
 * user can enter. It is /tmp/hotdesk-UID, or $HOTDESK_RUNTIME_DIR. */
#pragma once

/* Makes the folder if need be. Returns its path, which the caller frees, or NULL after a warning.
 */
char *rendezvous_folder(void);

/* A path for a new socket there, or NULL likewise. */
char *rendezvous_new_path(void);

#define RENDEZVOUS_SUFFIX ".sock"
