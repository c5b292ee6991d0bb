/* Calls between deployments, and from scripts. Each is a request like any other, which arrives on a
 * Unix socket that only this user's processes may use:
 *
 *   POST /APP/DEPLOYMENT/METHOD   a call. The header `lane` has a path that picks its lane
 *   GET /APP/DEPLOYMENT           answers with the deployment's name, or 404
 *
 * Names are percent-encoded, and an empty DEPLOYMENT is the app's first. The callee is looked up
 * for each call, in time linear in the number of deployments and replicas. Only this file makes
 * requests of WIRE_KIND_CALL, and a replica unpickles the body of no other kind. */
#pragma once

#include "http/h1/listener.h"

/* Handles calls between deployments. Each stream's `owner` must be the `struct ingress`. */
extern const struct stream_handler calls_handler;

/* Listens at an abstract address made of the last part of `server_name`, so that calls need no
 * folder and leave no file. Returns 0 or a libuv error. */
int calls_open(struct listener *listener, const char *server_name);
