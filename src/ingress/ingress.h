/* The public port: answers probes itself, and gives each other request to its app's queue. */
#pragma once

#include "core/deployment.h"
#include "http/h1/listener.h"
#include "ingress/auth.h"

struct ingress {
    struct listener listener;
    struct deployments *deployments;
    struct auth *auth;               /* NULL if no key is needed. */
    struct router apps;              /* To the deployment that takes each app's requests. */
    char *routes_json;               /* NULL until they are known. */
    enum spec_access_log access_log; /* For requests that reach no deployment. */
};

void ingress_init(struct ingress *ingress, struct deployments *deployments);

/* From now on, all but the health probes need a key. */
void ingress_require_key(struct ingress *ingress, struct auth *auth);

/* Routes to the deployments that there are now. */
void ingress_route(struct ingress *ingress);

/* Ends every request. */
void ingress_fini(struct ingress *ingress);
