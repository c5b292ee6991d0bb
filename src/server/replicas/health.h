/* A replica's health checks. It runs them; the core times them and counts the failures. */
#pragma once

#include "server/replicas/replica.h"

enum { HEALTH_FAILURES_MAX = 3 };

/* For a "checking" or a "checked" from an awake replica. */
void health_hear(struct member *member, const char *op, const char *error);
