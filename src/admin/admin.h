/* The read-only routes of the admin port and of the Unix socket.
 *
 * Any web page can point a DNS name of its own at 127.0.0.1, and so read a port there. On loopback,
 * a request must therefore name this machine as its Host. */
#pragma once

#include "admin/history.h"
#include "rollout/rollout.h"

/* The owner of both listeners. The server binds and opens them. */
struct admin {
    struct rollout *rollout;
    struct history history;
    struct listener port;    /* The admin port. */
    struct listener control; /* The Unix socket, which also has the routes of control.h. */
    unsigned stop_requests;  /* Counts /stop and signals. The second stops the server at once. */
};

/* With API keys, it requires one for all but /-/healthz and, on loopback, /metrics. */
extern const struct stream_handler admin_handler;
