/* The server as /status and `hotdesk status --json` show it. docs/serving.md lists the fields. */
#pragma once

#include <jansson.h>

struct server;

json_t *status_describe(struct server *server);
