/* A replica's health checks. It runs them; the core times them and counts the failures.
 *
 * A check that is due and cannot begin fails too, unless replies show that the event loop turns. An
 * app with no check may block its loop until the hang timeout, and fails only if it is stopped. */
#pragma once

#include "core/replica.h"

enum { HEALTH_FAILURES_MAX = 3 };

/* For a "has_checks", a "checking" or a "checked". */
void health_hear(struct consumer *consumer, const char *op, const char *error);

/* Call it about once a second, or more often. It may retire the replica, but never frees it. */
void health_watch(struct consumer *consumer, uint64_t now_ns);
