/* Frees memory for an import, for apps that load their model as they are imported.
 *
 * This marks the old version as unloading. The planner then stops its replicas (eviction.h), while
 * its requests wait. Once they have gone, this drops its templates, which the planner does not
 * know. If the update fails, the old version is imported again from its saved source text. */
#pragma once

#include "core/apps.h"

enum import_shortage {
    IMPORT_LACKS_HOST, /* Unload apps whose import would not fit in host memory a second time. */
    IMPORT_LACKS_GPU,  /* An import ran out of GPU memory, so unload apps that use a GPU. */
};

/* Begins to unload the active versions of the apps in `wanted` that are yet to be imported. Returns
 * whether there are any. `drain_timeout_s` is the update's, or negative. */
bool import_room_begin(struct deployments *deployments, const struct spec *wanted,
                       enum import_shortage shortage, double drain_timeout_s);

/* Returns whether the unloading apps' replicas have all gone, and if so kills their templates. */
bool import_room_advance(struct deployments *deployments);

/* Returns a deployment whose long stream keeps the old versions serving, or NULL. */
const struct deployment *import_room_find_streaming(const struct deployments *deployments);

/* Undoes import_room_begin(), so that the unloaded apps may have replicas again. */
void import_room_end(struct deployments *deployments);
