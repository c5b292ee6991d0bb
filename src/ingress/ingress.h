/* The public port: answers probes itself, and gives each other request to its app's queue. */
#pragma once

#include "core/deployment.h"
#include "http/listener.h"
#include "ingress/auth.h"

struct front {
    struct listener listener;
    struct deployments *deployments;
    struct guard *guard;             /* NULL if no key is needed. */
    struct router apps;              /* To the deployment that takes each app's requests. */
    char *routes_json;               /* NULL until they are known. */
    enum spec_access_log access_log; /* For requests that reach no deployment. */
};

void front_init(struct front *front, struct deployments *deployments);

/* From now on, all but the health probes need a key. */
void front_guard(struct front *front, struct guard *guard);

/* Routes to the deployments that there are now. */
void front_route(struct front *front);

/* Ends every request. */
void front_fini(struct front *front);
