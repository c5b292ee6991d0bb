/* API keys: the file that lists them, and whether a request has one. Zeroed means none.
 *
 * The file has a key on each line, and may have blank lines and # comments. No message quotes it.
 */
#pragma once

#include "base/buffer.h"

#include <stdio.h>

enum { KEYS_MAX = 1024, KEYS_KEY_BYTES_MAX = 1024, KEYS_FILE_BYTES_MAX = 2 << 20 };

struct keys {
    char (*all)[KEYS_KEY_BYTES_MAX + 1]; /* Each is filled up with NULs. */
    size_t count;
};

/* These return NULL, having replaced the keys with one or more, or else a message for the user that
 * the caller frees. `name` is the file's, for that message. */
char *keys_parse(struct keys *keys, FILE *stream, const char *name);
char *keys_read(struct keys *keys, const char *path);

void keys_fini(struct keys *keys);

/* Takes an Authorization header's value: a bearer token, or Basic with any user and the key as the
 * password. The time depends only on its length and on the number of keys. */
bool keys_accept(const struct keys *keys, struct bytes authorization);
