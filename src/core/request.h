/* A request, from when its body has arrived until it ends, which it does exactly once: answered,
 * refused, timed out, abandoned by its client, or lost with its replica.
 *
 * It borrows its connection, and with it the parsed request, for all of that time. Replicas name it
 * by `id`, so what they say after its end is ignored. */
#pragma once

#include "core/deployment.h"
#include "http/h1/connection.h"

struct request {
    struct job job;
    uint64_t id;
    struct deployment *deployment;
    struct connection *connection;
    const struct plan_call *call; /* If a deployment made it; see calls.h. */
    uint64_t affinity;            /* Its key, or 0; see affinity.h. */
    uint64_t ticket;              /* While it is offered. */

    struct consumer *consumer; /* Once it is running. */
    struct list in_replica;
    uint64_t started_ns;
    uint64_t deadlock_notified_ns; /* When it last was, or 0; see deadlocks.h. */

    int status;          /* 0 until its reply has started. */
    uint64_t replied_ns; /* When its reply started. */
    uint64_t reply_bytes, credited_bytes;
    struct websocket *websocket; /* Once the app has accepted one, */
    uint64_t handshake_ns;       /* which took this much of its run. */
};

static inline struct request *request_of(struct job *job)
{
    return CONTAINER_OF(job, struct request, job);
}

/* Takes over the connection's request. `path` is what follows the route prefix. */
void request_begin(struct deployment *deployment, struct connection *connection, struct bytes path);

/* As WIRE_REQUEST carries it. `head` lasts until the next call. */
struct request_payload {
    struct bytes head, body;
    int fd;
};
struct request_payload request_encode(const struct request *request);

/* A replica's frame about this request. Returns 0, or -EPROTO if it is malformed. */
int request_on_frame(struct request *request, const struct wire_frame *frame);

/* For the `struct http_handler` of a port whose connections have requests. */
void request_on_gone(struct connection *connection);
void request_on_flushed(struct connection *connection);

/* For its `struct connection_group`: whether an idle replica is about to claim the request. */
bool request_is_starting(struct connection *connection);

/* These end it, except that a request whose replica is lost may wait again. */
void request_time_out(struct request *request);
void request_lose_replica(struct request *request, const char *how);
void request_fail(struct request *request, int status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
