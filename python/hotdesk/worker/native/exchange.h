/* One request in a replica, from its claim to exchange.end(), which gives its slot back.
 *
 * It refers to its task, callback and waiters only until then, so it needs no garbage collection.
 */
#pragma once

#include "scope.h"

enum reply_state {
    REPLY_UNSTARTED,
    REPLY_HELD, /* Its head waits here to leave with the body. */
    REPLY_STARTED,
    REPLY_WHOLE, /* It has ended for the core and the client, but the app has yet to say so. */
    REPLY_ENDED,
};

/* Which slot a request has. */
struct claim {
    uint64_t id;
    uint64_t claimed_ns;
    unsigned lane;
};

struct exchange {
    PyObject_HEAD
    struct consumer *consumer;
    struct claim claim;
    uint64_t arrived_ns;
    PyObject *request_id, *headers;
    PyObject *task; /* Python's, as is `threads`. */
    int threads;
    PyObject *on_message; /* Python's too, for a WebSocket; or NULL. */
    PyObject *waiters;    /* A list of futures, or NULL. */

    PyObject *body; /* Until it is received; NULL if it is in a file. */
    int body_fd;
    uint64_t body_bytes, received_bytes;
    bool has_received_body;

    enum reply_state reply;
    struct buffer head;
    uint64_t unsent_bytes; /* Of the body's declared length. */
    uint64_t uncredited_bytes;

    bool is_gone;      /* No one waits for the reply any more. */
    bool is_cancelled; /* Python's. Without it, what a request sends once it is gone is dropped. */
    unsigned dropped_count;
    bool is_listening; /* The app has asked to be told so. */
    bool has_failed;   /* The core has been told so, and waits to hear of the end. */
    bool has_ended;
};

extern PyType_Spec exchange_spec;

/* Takes `body_fd`, which is -1 unless the body is in a file. */
struct exchange *exchange_new(struct consumer *consumer, struct claim claim,
                              const struct scope_source *source, int body_fd);

bool exchange_must_wait_to_receive(struct exchange *exchange);
PyObject *exchange_receive(struct exchange *exchange);

/* A future that exchange_notify() completes. The last two return 0 or -1. */
PyObject *exchange_new_waiter(struct exchange *exchange);
int exchange_notify(struct exchange *exchange);
int exchange_notify_later(struct exchange *exchange, double delay_s);

/* Whoever waits to send or to receive then stops waiting. Returns 0 or -1. */
int exchange_end_reply(struct exchange *exchange);
