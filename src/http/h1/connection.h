/* The HTTP/1 carrier of streams: one client's socket, with one stream at a time.
 *
 *   IDLE ─▶ READING ─▶ STORING ─▶ HANDLING ─▶ FLUSHING ─▶ IDLE, or LINGERING ─▶ CLOSED
 *
 * The handler has the stream during HANDLING. Pipelined requests wait their turn. A client that
 * closes its sending side has left, unless it does so right after its request and is still there
 * to read. This header is private to the folder. */
#pragma once

#include "http/h1/listener.h"
#include "http/h1/parser.h"
#include "http/h1/progress.h"
#include "http/h1/reply.h"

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
    struct listener *listener;
    struct list link, flush_link;
    struct stream stream;
    enum connection_state state;
    uint64_t since_ms; /* When the state's timeout began, on the loop's clock. */

    struct buffer input; /* Pipelined requests, or WebSocket frames. */
    struct parser parser;
    struct ws *ws;          /* Set once a valid WebSocket handshake has arrived. */
    uint64_t began_ns;      /* When a request that takes several reads began; or 0. */
    uint64_t last_input_ms; /* When input last arrived during LINGERING. */
    bool is_half_closed;    /* The client has stopped sending, and has the reply's first byte. */

    /* The reply on its way to the client. See output.h. */
    struct reply reply;
    struct buffer output, writing;
    struct spool {
        bool is_open;
        int fd;
        uint64_t start, end; /* The unsent part of the file. */
    } spool;
    struct progress progress;
    uv_write_t write;
    int write_error;
    size_t held_head_bytes; /* Reply headers at the end of `output`, held back for the body. */
    uint64_t delayed_ms;    /* The time that this reply's finished writes waited for the client. */
    uint64_t writing_ms;    /* When this reply last began to wait for its client; or 0. */
    bool is_aborted;        /* The reply is incomplete, so the connection closes after it. */
    bool is_unspooled;      /* The reply got no spool file, and waits in memory. */

    /* What the connection holds of the server's memory, files and descriptors. See limits.h. */
    struct list overflow_link;
    struct account *account; /* NULL while the connection is charged to none. */
    struct store_usage held;
    uint64_t reserved_bytes;  /* The file size that is reserved for the request's body. */
    uint64_t announced_bytes; /* Reply bytes that are reserved, and still in the replica. */
    uint64_t paused_bytes;    /* The size of a large streamed piece that is not written yet. */
    bool is_over_limit;       /* The connection was accepted while the port was full. */
    bool lacks_room;          /* limits_charge() refused the request: close after the reply. */
};

/* Accepts a client, or returns NULL. A Unix socket accepts only this user and root. */
struct connection *connection_accept(struct listener *listener);

/* Writes what the socket takes, and moves on to the next request once the reply has left. */
void connection_flush(struct connection *connection);

/* Answers a request with an error, and closes afterwards, since the rest of it may be unread. */
void connection_refuse(struct connection *connection, int status, const char *reason);

/* Reads what has arrived, without waiting for the loop. This may call the handler. */
void connection_read_now(struct connection *connection);

/* Frees the connection's input and output buffers, if they are large and empty. */
void connection_trim(struct connection *connection);

bool connection_was_reset(const struct connection *connection);
void connection_close(struct connection *connection);

/* Returns a socket's address, or zeros. `get` is uv_tcp_getsockname or uv_tcp_getpeername. */
struct http_address connection_read_address(const uv_tcp_t *tcp,
                                            int (*get)(const uv_tcp_t *, struct sockaddr *, int *));

static inline struct connection *connection_of(const struct stream *stream)
{
    return CONTAINER_OF(stream, struct connection, stream);
}

static inline uint64_t connection_now_ms(const struct connection *connection)
{
    return uv_now(connection->socket.handle.loop);
}

static inline int connection_fd(const struct connection *connection)
{
    uv_os_fd_t fd = -1;

    uv_fileno(&connection->socket.handle, &fd);
    return fd;
}

static inline bool connection_is_uploading(const struct connection *connection)
{
    return connection->state == CONNECTION_READING || connection->state == CONNECTION_STORING;
}

static inline void connection_enter(struct connection *connection, enum connection_state state)
{
    connection->listener->uploading -= connection_is_uploading(connection);
    connection->state = state;
    connection->listener->uploading += connection_is_uploading(connection);
    connection->since_ms = connection_now_ms(connection);
}

static inline void connection_schedule_flush(struct connection *connection)
{
    if (connection->state != CONNECTION_CLOSED)
        list_append_once(&connection->listener->to_flush, &connection->flush_link);
}
