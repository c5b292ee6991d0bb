/* Makes room for an import, for apps that load their model as they are imported.
 *
 * The planner knows only replicas, so it cannot do this. The old version's replicas drain, callers
 * first, and its requests wait. Its templates go too. If the update fails, it imports again, from
 * the text that its modules had. While a lasting stream (policy/planner/hold.h) keeps one replica,
 * all of them serve on. */
#pragma once

#include "core/apps.h"

enum vacate_want {
    VACATE_HOST, /* If the old versions' imports would not fit a second time. */
    VACATE_GPU,  /* An import has run out. */
};

/* For the running versions of those apps of `wanted` that have no description yet. Returns whether
 * there is anything to do. `drain_timeout_s` is the update's, or negative. */
bool vacate_begin(struct deployments *deployments, const struct spec *wanted, enum vacate_want want,
                  double drain_timeout_s);

/* Returns whether they have gone. */
bool vacate_advance(struct deployments *deployments);

/* One of them that serves on for the sake of a stream, or NULL. */
const struct deployment *vacate_find_streaming(const struct deployments *deployments);

/* Lets them have replicas again. */
void vacate_end(struct deployments *deployments);
