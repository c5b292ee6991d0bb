/* Calls between deployments, and from scripts. Each is a request like any other, which arrives on a
 * Unix socket that only this user's processes may use:
 *
 *   POST /APP/DEPLOYMENT/METHOD   a call. The header `lane` has a path that picks its lane
 *   GET /APP/DEPLOYMENT           answers with the deployment's name, or 404
 *
 * Names are percent-encoded, and an empty DEPLOYMENT is the app's first. The callee is looked up
 * for each call, in time linear in the number of deployments and replicas. Bodies are Python's
 * business. A replica unpickles a body only if the method is CALLS_METHOD, which the parser accepts
 * from no client, and the server has no address, which it lacks on no TCP port. */
#pragma once

#include "core/deployment.h"
#include "http/h1/listener.h"

#define CALLS_METHOD "CALL"

/* Listens at an abstract address made of the last part of `server_name`, so that calls need no
 * folder and leave no file. Returns 0 or a libuv error; the listener is initialised either way. */
int calls_open(struct listener *listener, struct deployments *deployments, const char *server_name);

/* For the plan's count of unanswered calls. It is harmless if the caller has been removed since. */
void calls_note_ended(struct deployment *callee, const struct plan_call *call);
