/* For --api-key-file: turns away a request that has no key, as soon as its head has arrived.
 *
 * While requests come, it looks at the file once a second, so keys are rotated by editing that. A
 * file that has become unusable leaves the keys as they were. Zeroed means that no key is needed.
 */
#pragma once

#include "http/h1/connection.h"
#include "http/keys.h"

struct auth {
    char *path; /* Absolute. */
    struct keys keys;
    bool is_watched;         /* A pipe can be read only once. */
    uint64_t looked_ms;      /* On the loop's clock. */
    uv_timespec_t change_at; /* The file's, when it was last read. */
    uint64_t inode;
    char *error; /* The last that was logged. */
};

/* Returns false after logging why the file will not do. */
bool auth_init(struct auth *auth, const char *path);
void auth_fini(struct auth *auth);

/* Returns NULL, or what to say with a 401. */
const char *auth_authorize(struct auth *auth, struct connection *connection);
