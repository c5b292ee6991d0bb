/* Makes room for an import, for apps that load their model as they are imported.
 *
 * The planner knows only replicas, so it cannot do this. The old version's replicas drain, callers
 * first, and its requests wait. Its templates go too. If the update fails, it imports again, from
 * the text that its modules had. While a lasting stream (policy/planner/protection.h) keeps one replica,
 * all of them serve on. */
#pragma once

#include "core/apps.h"

enum import_shortage {
    IMPORT_LACKS_HOST, /* If the old versions' imports would not fit a second time. */
    IMPORT_LACKS_GPU,  /* An import has run out. */
};

/* For the running versions of those apps of `wanted` that have no description yet. Returns whether
 * there is anything to do. `drain_timeout_s` is the update's, or negative. */
bool import_room_begin(struct deployments *deployments, const struct spec *wanted, enum import_shortage want,
                  double drain_timeout_s);

/* Returns whether they have gone. */
bool import_room_advance(struct deployments *deployments);

/* One of them that serves on for the sake of a stream, or NULL. */
const struct deployment *import_room_find_streaming(const struct deployments *deployments);

/* Lets them have replicas again. */
void import_room_end(struct deployments *deployments);
