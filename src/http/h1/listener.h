/* A listening socket and the connections that came from it.
 *
 * Binding and opening are separate, so that a port in use is reported before a model is loaded
 * although the port opens only afterwards. Its memory must outlive the loop. */
#pragma once

#include "http/h1/connection.h"

#define LISTENER_KEEP_ALIVE_NS SECONDS(90)

enum { LISTENER_CONNECTIONS_MAX = 64 }; /* Until listener_limit(). */

struct listener {
    struct connection_group connections;
    struct store store; /* Unless its connections are pointed at another listener's. */
    uint16_t port;      /* Once bound; the real one, if 0 was asked for. */

    union http_socket socket;
    bool is_bound, is_open;
    uv_timer_t sweep;
};

void listener_init(struct listener *listener, uv_loop_t *loop, const struct http_handler *handler,
                   void *owner);

/* With this many connections and files of bodies, a new client is an excess one; see
 * admission.h. `when_full` is the text of its 503. */
void listener_limit(struct listener *listener, size_t count, const char *when_full);

/* These return 0 or a libuv error. Only the first may be tried again after one. */
int listener_bind(struct listener *listener, const char *host, uint16_t port);
int listener_bind_path(struct listener *listener, const char *path);
int listener_bind_abstract(struct listener *listener, const char *name);
int listener_open(struct listener *listener);

/* For a port that speaks no HTTP. Returns a socket or a libuv error, and sets a `port` of 0. */
int listener_bind_socket(const char *host, uint16_t *port);

/* Call before the loop sleeps. Returns whether there was anything to do. */
bool listener_flush(struct listener *listener);

/* Takes no new connection, and closes each of the others once it has no request. */
void listener_drain(struct listener *listener);

/* Closes everything now. */
void listener_fini(struct listener *listener);
