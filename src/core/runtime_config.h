/* Settings that a replica takes while it runs, such as Ray Serve's `user_config`.
 *
 * To the core they are opaque text. A replica starts with the latest, and is sent later ones one at
 * a time whenever it is awake, and one that is parked or loading claims no request until it has
 * them. */
#pragma once

#include "core/replica.h"

bool runtime_config_differs(const struct spec_deployment *this, const struct spec_deployment *that);

/* Sends the deployment's settings, if the replica is awake and has others. */
void runtime_config_sync(struct replica *replica);

/* A consumer's "configured". `error` may be NULL. */
void runtime_config_on_reply(struct consumer *consumer, const char *error);

/* It has died or hung. If it was taking the settings, that counts as refusing them. */
void runtime_config_on_replica_lost(const struct replica *replica, const char *how);

/* Whether every replica that is awake has them, and any that was has answered to them. */
bool runtime_config_is_applied(const struct deployment *deployment);
