/* A listening socket, and the HTTP/1 connections that it has accepted. Its handler sees only their
 * streams.
 *
 * Binding and opening are separate, so that a port in use is reported before a model is loaded
 * although the port opens only afterwards. A listener's memory must outlive the loop. */
#pragma once

#include "base/list.h"
#include "base/units.h"
#include "http/body.h"
#include "http/stream.h"

#define LISTENER_KEEP_ALIVE_NS SECONDS(90)

union http_socket {
    uv_handle_t handle;
    uv_stream_t stream;
    uv_tcp_t tcp;
    uv_pipe_t pipe;
};

struct listener {
    /* Settings, which the owner may change after listener_init(). */
    const struct stream_handler *handler;
    void *owner;
    struct body_pool bodies; /* `bodies.store` is `&store`, or another listener's, to share it. */
    uint64_t keep_alive_ns, stall_ns;
    uint64_t (*count_room)(const struct listener *listener); /* Memory for buffers; may be NULL. */

    uint16_t port;    /* Set once bound; the real port, if 0 was asked for. */
    bool is_loopback; /* It is bound to a loopback address. */
    size_t uploading; /* Connections whose request is still arriving. */
    bool is_open, is_draining;
    union http_socket socket;
    struct store store;
    struct list connections, to_flush;
    uv_timer_t sweep;

    /* The port's limit on descriptors, and the connections beyond it. See limits.h. */
    size_t descriptors_max, margin;
    size_t charged_count; /* Descriptors that are charged to an account. */
    size_t overflow_count;
    struct list overflow;
    uint64_t measured_ms;
    const char *full_text;
};

/* Initialises a listener with limits that suit an admin port. */
void listener_init(struct listener *listener, uv_loop_t *loop, const struct stream_handler *handler,
                   void *owner);

/* Limits the connections and their files to `count`. `full_text` is the 503 for further clients. */
void listener_limit(struct listener *listener, size_t count, const char *full_text);

/* These return 0 or a libuv error. Only listener_bind() may be tried again after an error. */
int listener_bind(struct listener *listener, const char *host, uint16_t port);
int listener_bind_path(struct listener *listener, const char *path);
int listener_bind_abstract(struct listener *listener, const char *name);
int listener_open(struct listener *listener);

/* Binds a TCP socket for another protocol. Returns the socket or a libuv error. */
int listener_bind_socket(const char *host, uint16_t port);

/* Writes buffered replies; call it before the loop sleeps. Returns whether there was any work. */
bool listener_flush(struct listener *listener);

/* Counts the connections that have spent over `min_ms` receiving a request or finishing a reply. */
uint32_t listener_count_in_transit(const struct listener *listener, uint64_t min_ms);

/* Stops accepting, and closes each connection once it has no request. */
void listener_drain(struct listener *listener);

/* Closes every connection now. */
void listener_fini(struct listener *listener);
