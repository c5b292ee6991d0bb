/* The libraries that a deployment's template has yet to preload.
 *
 * One replica, the recorder, reports the libraries that it imported beyond its template's. The
 * template imports those too, so that later replicas share them. A replica that sets other
 * environment variables for a preloaded library than the recorder did has "diverged", which ends
 * preloading for good. python/hotdesk/worker/template/_preload_recorder.py is the replica's half.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

struct preloads {
    json_t *pending;        /* Imports, in the recorder's order. */
    size_t in_progress;     /* How many of the first of those a candidate is importing. */
    uint64_t recorder;      /* The recorder's replica number, or 0. */
    uint64_t last_recorder; /* The next recorder must have a higher number. */
    bool is_stopped;        /* An import failed, so further reports are ignored. */
    bool has_diverged;
};

/* Adds a replica's report if that replica is the recorder, or may become it. */
void preloads_add(struct preloads *preloads, uint64_t replica_number, bool may_become_recorder,
                  json_t *imports);

/* Removes the imports in progress, which have passed the audit. */
void preloads_commit(struct preloads *preloads);

/* Stops preloading after a failure. The `safe_count` imports before it get another try; later ones
 * might depend on the one that failed. */
void preloads_stop(struct preloads *preloads, size_t safe_count);

/* Handles a library, at index `safe_count`, that is from now on treated as the user's code. The
 * next try preloads only what it begins by importing, and a later replica records the rest. */
void preloads_exclude(struct preloads *preloads, size_t safe_count);

/* Starts afresh, once the process that had the preloaded libraries has gone. */
void preloads_reset(struct preloads *preloads);
