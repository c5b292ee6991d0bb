/* Takes streams to deployments: from the public port by their path, and from the socket of calls.h
 * by name. The public port answers health probes itself. */
#pragma once

#include "core/deployment.h"
#include "http/h1/listener.h"
#include "ingress/auth.h"

struct ingress {
    struct listener listener; /* The public port. Its store is that of `calls` too. */
    struct listener calls;
    struct deployments *deployments;
    struct auth *auth;               /* NULL if no key is needed. */
    struct router apps;              /* From each app's route prefix to its first deployment. */
    char *routes_json;               /* The body of /-/routes. NULL until ingress_route(). */
    enum spec_access_log access_log; /* The format for requests that reach no deployment. */
};

/* Also raises the descriptor limit, so start the supervisor first: user code keeps the original. */
void ingress_init(struct ingress *ingress, struct deployments *deployments);

/* Applies the server's settings, and reads its API keys. Returns false after logging an error. */
bool ingress_configure(struct ingress *ingress, const struct spec *spec);

/* Rebuilds the routes from the current deployments. */
void ingress_route(struct ingress *ingress);

/* Ends every request. */
void ingress_fini(struct ingress *ingress);

/* The public port's handler, whose streams' owner is the ingress. */
extern const struct stream_handler ingress_handler;
