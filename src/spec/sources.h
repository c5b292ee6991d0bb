/* Whether files are as they were when a Python process read them.
 *
 * `sources` is an object from a path to its stamp: the time of its last change and its size, as
 * python/hotdesk/environments/sources.py writes them. NULL has no files. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* The stamp that the file has now. */
json_t *sources_stamp(const char *path);

/* The first path whose stamp differs, or NULL. It costs a stat() for each. */
const char *sources_find_change(json_t *sources);
