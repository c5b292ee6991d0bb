/* Detects whether an app's files have changed since a Python process read them.
 *
 * `sources` is an object from a path to its stamp: the time of its last change and its size, as
 * python/hotdesk/environments/sources.py writes them. NULL has no files. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* Returns the file's present stamp, as a new string. It is empty if there is no such file. */
json_t *sources_stamp(const char *path);

/* Returns the first path whose stamp has changed, or NULL. It costs a stat() for each. */
const char *sources_find_change(json_t *sources);
