/* One client's socket: reads a whole request, lends it to the handler, and writes the reply.
 *
 *   IDLE ─▶ READING ─▶ STORING ─▶ HANDLING ─▶ FLUSHING ─▶ IDLE, or LINGERING ─▶ CLOSED
 *
 * The handler has the connection from `on_request` until its reply has ended or `on_gone`, and must
 * not touch it afterwards. No function here calls the handler back before it returns: replies only
 * fill a buffer, and connection_flush() does the rest before the loop sleeps. Pipelined requests
 * wait their turn. A client that closes its sending side has left, unless it does so right after
 * its request and is still there to read.
 *
 * A reply leaves in this order: `writing`, then `spool`, then `output`, to which it is added. */
#pragma once

#include "base/list.h"
#include "base/units.h"
#include "http/h1/progress.h"
#include "http/h1/reply.h"
#include "http/h1/spool.h"

#include <netinet/in.h>

#define CONNECTION_UNSENT_BYTES_MAX GIB(2)

struct connection;

struct http_handler {
    void (*on_request)(struct connection *connection);
    /* Each of these may be NULL. */
    void (*on_gone)(struct connection *connection);
    void (*on_flushed)(struct connection *connection); /* All of the reply so far has left. */
    void (*on_refused)(struct connection *connection, int status); /* Answered without you. */
    /* An ended reply has left, after waiting for a slow client. The request can still be read. */
    void (*on_delivered)(struct connection *connection, uint64_t waited_ns);
    /* The client of a WebSocket has added to `input`, from which you consume what you can. */
    void (*on_input)(struct connection *connection);
};

/* What the connections of one listener account. */
struct connection_group {
    const struct http_handler *handler;
    void *owner;
    const char *(*authorize)(
        struct connection *connection); /* As in `struct parser`; may be NULL. */
    struct bytes challenge;             /* The header lines of its 401. */
    struct body_pool bodies;
    uint64_t keep_alive_ns, stall_ns;
    struct list all, unsettled;
    size_t count;

    /* Each of these may be NULL. */
    uint64_t (*count_room)(const struct connection_group *group);   /* As in `struct store_room`. */
    struct account *(*find_account)(struct connection *connection); /* By its head; or NULL. */
    bool (*is_starting)(struct connection *connection); /* Its request has no wait ahead of it. */

    /* See admission.h. */
    size_t count_max, margin;
    size_t charged_count, surplus_count;
    struct list surplus;
    uint64_t measured_ms;
    const char *when_full; /* What the 503 says. */

    size_t uploading; /* Those that are READING or STORING. */
    bool closing;     /* No connection gets a further request. */
};

struct http_address {
    char host[INET6_ADDRSTRLEN]; /* Empty on a Unix socket. */
    uint16_t port;
    pid_t pid; /* Of the client, on a Unix socket. */
};

union http_socket {
    uv_handle_t handle;
    uv_stream_t stream;
    uv_tcp_t tcp;
    uv_pipe_t pipe;
};

enum connection_state {
    CONNECTION_IDLE,
    CONNECTION_READING,
    CONNECTION_STORING, /* The body has arrived, and is still being written to its file. */
    CONNECTION_HANDLING,
    CONNECTION_FLUSHING,
    CONNECTION_LINGERING, /* Closing now, with input unread, would destroy the reply in transit. */
    CONNECTION_CLOSED,
};

struct connection {
    union http_socket socket;
    struct connection_group *group;
    struct http_address client, server;
    struct parser parser;
    void *context;      /* The handler's. */
    uint64_t upload_ns; /* From the request's first byte to `on_request`; 0 if it came at once. */

    enum connection_state state;
    struct list link, unsettled;
    struct reply reply;
    struct buffer input, output, writing;
    struct spool spool;
    struct progress progress;
    uv_write_t write;
    bool is_reading, is_cut, has_started_reply;
    bool is_half_closed;   /* Then the first byte of the reply has been sent ahead. */
    size_t withheld_bytes; /* A stream's head, which ends `output` and can still be taken back. */
    uint64_t withheld_ms;  /* Since when. */
    bool was_delayed;      /* The socket could not take all of this reply at once. */
    uint64_t delayed_ms;   /* For how long, not counting the write under way, */
    uint64_t writing_ms;   /* which began then. */
    uint64_t began_ns;     /* When a request that comes in pieces began; or 0. */
    uint64_t since_ms;     /* When the state's timeout began, on the loop's clock. */
    uint64_t heard_ms;     /* When input last came while it was lingering. */

    /* See admission.h. */
    bool is_excess;
    struct list surplus;
    struct account *account; /* Or NULL. */
    struct store_usage held;
    uint64_t promised_bytes; /* The size to which the file of its body may grow unasked. */
    uint64_t coming_bytes;   /* Of its reply, announced. `spool` has room for them if it is open. */
    uint64_t paused_bytes;   /* As in `struct store_usage`. */
    bool is_unspooled;       /* Its reply got no file, and waits in memory. */
};

/* Accepts a client. A Unix socket takes only this user and root. */
void connection_accept(struct connection_group *group, uv_stream_t *listener);

void connection_flush(struct connection *connection);
void connection_close_if_idle(struct connection *connection);
void connection_close(struct connection *connection);

/* Reading stops while much of `input` is left. This resumes it. */
void connection_note_input_taken(struct connection *connection);

/* For how long, in all, some of this reply has been waiting for its client. */
uint64_t connection_delayed_ns(const struct connection *connection);

/* These return NULL or a fault, as in reply.h. After a `last` that succeeds, the reply has ended.
 */
const char *connection_start_reply(struct connection *connection, const struct reply_head *head,
                                   uint64_t body_bytes);
const char *connection_send(struct connection *connection, struct bytes body, bool last);

/* Takes back a started reply, if none of it has left, so that another can be started. */
bool connection_retract_reply(struct connection *connection);

/* Ends a started reply so that the client can tell that it is incomplete. */
void connection_cut_reply(struct connection *connection);

#define HTTP_TEXT "text/plain; charset=utf-8"
#define HTTP_JSON "application/json"

/* A whole reply of our own. `ours` is as in `struct reply_head`. */
void connection_answer(struct connection *connection, int status, const char *content_type,
                       struct bytes ours, struct bytes body);

/* ---- For the other files of this folder ---- */

static inline void connection_schedule_flush(struct connection *connection)
{
    list_append_once(&connection->group->unsettled, &connection->unsettled);
}

int connection_fd(const struct connection *connection);
bool connection_was_reset(const struct connection *connection);

/* Answers a request that cannot be read to its end, after which no other can be found. */
void connection_refuse(struct connection *connection, int status, const char *reason);

/* Takes what has arrived, without waiting for the loop to say so. It may call the handler. */
void connection_read_now(struct connection *connection);

/* Frees the large buffers that are empty. */
void connection_trim(struct connection *connection);
