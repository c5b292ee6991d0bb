/* Settings that a replica takes without a restart. To the core they are opaque text.
 *
 * A replica starts with the latest version, and is sent later ones, one at a time, while it is
 * awake. A replica that misses a change while parked or loading takes no request without it. */
#pragma once

#include "core/replica.h"

bool runtime_config_differs(const struct spec_deployment *this, const struct spec_deployment *that);

/* Sends the deployment's config to a replica that has an older one, or marks that as stale. */
void runtime_config_sync(struct replica *replica);

/* Handles one consumer's "configured". `error` may be NULL. */
void runtime_config_on_reply(struct replica *replica, const char *error);

/* Records that a replica died or hung. If it was applying the config, that counts as a refusal. */
void runtime_config_on_replica_lost(const struct replica *replica, const char *how);

/* Returns whether the replicas have acknowledged every config that they were sent. */
bool runtime_config_is_applied(const struct deployment *deployment);
