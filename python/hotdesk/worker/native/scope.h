/* Turns a request from the wire into an ASGI scope. */
#pragma once

#include "module.h"

#include "wire/wire.h"

struct scope_source {
    struct wire_request fixed;
    struct bytes method, target, client, server, headers, body;
};

/* Returns 0, or -1 with an exception set. */
int scope_decode(struct bytes payload, struct scope_source *source);

/* A copy of `common` with the request's own keys added, and a copy of its "state" if it has one.
 * `*request_id` gets a reference to the X-Request-ID, as bytes. */
PyObject *scope_new(const struct scope_source *source, PyObject *common, PyObject **request_id);
