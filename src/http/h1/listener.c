#include "http/h1/listener.h"

#include "http/h1/limits.h"
#include "http/h1/timeouts.h"
#include "http/loopback.h"

#include <assert.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* One pass over all connections costs less than a timer that each request would have to move. */
enum { SWEEP_MS = 1000, DRAINING_SWEEP_MS = 100 };

enum { DEFAULT_DESCRIPTORS_MAX = 64, KERNEL_UNSENT_BYTES = 256 << 10 };
enum { BACKLOG = 65535 }; /* The kernel lowers it to net.core.somaxconn. */

static void on_sweep(uv_timer_t *timer)
{
    struct listener *listener = timer->data;

    limits_measure(listener);
    bool is_crowded = limits_is_crowded(listener);
    LIST_EACH (connection, &listener->connections, struct connection, link)
        timeouts_check(connection, is_crowded);
    if (list_empty(&listener->connections))
        uv_timer_stop(timer);
}

/* Closes the oldest over-limit or lingering connection that it can, to free a descriptor. Linear in
 * those that are still being answered. */
static void close_oldest_overflow(struct listener *listener)
{
    LIST_EACH (connection, &listener->overflow, struct connection, overflow_link) {
        if (connection->state <= CONNECTION_READING)
            connection_read_now(connection); /* It may be a health probe that is still unread. */
        if (connection->state <= CONNECTION_READING && connection->is_over_limit)
            connection_refuse(connection, 503, listener->full_text);
        if (connection->state == CONNECTION_FLUSHING)
            connection_flush(connection);
        if (connection->state >= CONNECTION_LINGERING) {
            connection_close(connection);
            return;
        }
    }
}

static void on_connection(uv_stream_t *stream, int error)
{
    struct listener *listener = stream->data;

    if (error)
        return;
    if (!uv_is_active((uv_handle_t *)&listener->sweep)) {
        limits_measure(listener);
        uv_timer_start(&listener->sweep, on_sweep, SWEEP_MS, SWEEP_MS);
    }
    struct connection *connection = connection_accept(listener);
    if (connection && limits_on_accept(connection))
        close_oldest_overflow(listener);
}

void listener_limit(struct listener *listener, size_t count, const char *full_text)
{
    listener->descriptors_max = count;
    listener->full_text = full_text;
    listener->margin = count / 16 + 4;
    /* Body files may exceed the limit a little, so that the last connections can still upload. */
    listener->bodies.descriptors_max = count + listener->margin / 2;
}

void listener_init(struct listener *listener, uv_loop_t *loop, const struct stream_handler *handler,
                   void *owner)
{
    *listener = (struct listener){
        .handler = handler,
        .owner = owner,
        .bodies = {.loop = loop, .store = &listener->store, .body_bytes_max = BODY_SMALL_BYTES},
        .keep_alive_ns = LISTENER_KEEP_ALIVE_NS,
        .stall_ns = TIMEOUTS_STALL_NS,
    };
    listener_limit(listener, DEFAULT_DESCRIPTORS_MAX,
                   "This port takes only a few connections at once. Close some.");
    list_init(&listener->connections);
    list_init(&listener->to_flush);
    list_init(&listener->overflow);
    uv_timer_init(loop, &listener->sweep);
    listener->sweep.data = listener;
}

/* Returns the socket or an error. libuv's own bind reports "in use" only at listen(). */
static int bind_socket(const struct sockaddr *address, size_t address_size)
{
    int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -errno;

    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (!bind(fd, address, (socklen_t)address_size))
        return fd;
    int error = -errno;
    close(fd);
    return error;
}

int listener_bind_socket(const char *host, uint16_t port)
{
    struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM};
    char service[8];

    snprintf(service, sizeof service, "%u", port);
    if (getaddrinfo(host, service, &hints, &found))
        return UV_EAI_NONAME;
    assert(found);

    /* Prefer IPv4, which clients mostly try for a name with both kinds, such as localhost. */
    const struct addrinfo *chosen = found;
    while (chosen && chosen->ai_family != AF_INET)
        chosen = chosen->ai_next;
    chosen = chosen ? chosen : found;
    int fd = bind_socket(chosen->ai_addr, chosen->ai_addrlen);
    freeaddrinfo(found);
    return fd;
}

int listener_bind(struct listener *listener, const char *host, uint16_t port)
{
    int fd = listener_bind_socket(host, port);
    if (fd < 0)
        return fd;

    /* Connections inherit this option. Without it the kernel would hold megabytes for each slow
     * reader, which a cgroup counts as ours. */
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){KERNEL_UNSENT_BYTES}, sizeof(int));
    uv_tcp_init(listener->sweep.loop, &listener->socket.tcp);
    int error = uv_tcp_open(&listener->socket.tcp, fd);
    struct http_address bound = connection_read_address(&listener->socket.tcp, uv_tcp_getsockname);
    listener->port = bound.port;
    listener->is_loopback = loopback_has_address(bound.host);
    return error;
}

int listener_bind_path(struct listener *listener, const char *path)
{
    uv_pipe_init(listener->sweep.loop, &listener->socket.pipe, 0);
    return uv_pipe_bind(&listener->socket.pipe, path);
}

int listener_bind_abstract(struct listener *listener, const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct bytes text = bytes_from(name);

    assert(text.size < sizeof address.sun_path);
    memcpy(address.sun_path + 1, text.data, text.size);
    size_t size = offsetof(struct sockaddr_un, sun_path) + 1 + text.size;
    int fd = bind_socket((struct sockaddr *)&address, size);
    if (fd < 0)
        return fd;

    uv_pipe_init(listener->sweep.loop, &listener->socket.pipe, 0);
    return uv_pipe_open(&listener->socket.pipe, fd);
}

int listener_open(struct listener *listener)
{
    listener->socket.handle.data = listener;
    int error = uv_listen(&listener->socket.stream, BACKLOG, on_connection);
    listener->is_open = !error;
    return error;
}

bool listener_flush(struct listener *listener)
{
    bool any = !list_empty(&listener->to_flush);

    while (!list_empty(&listener->to_flush))
        connection_flush(LIST_FIRST(&listener->to_flush, struct connection, flush_link));
    return any;
}

uint32_t listener_count_in_transit(const struct listener *listener, uint64_t min_ms)
{
    uint32_t count = 0;

    LIST_EACH (connection, &listener->connections, struct connection, link)
        count += connection->state != CONNECTION_IDLE && connection->state != CONNECTION_HANDLING &&
                 connection->since_ms + min_ms < connection_now_ms(connection);
    return count;
}

void listener_drain(struct listener *listener)
{
    if (listener->socket.handle.type != UV_UNKNOWN_HANDLE && !listener->is_draining)
        uv_close(&listener->socket.handle, NULL);
    listener->is_open = false;
    listener->is_draining = true;
    LIST_EACH (connection, &listener->connections, struct connection, link) {
        int unread_bytes = 0;
        connection->stream.is_draining = true;
        ioctl(connection_fd(connection), FIONREAD, &unread_bytes);
        if (connection->state == CONNECTION_IDLE && !unread_bytes)
            connection_close(connection);
    }
    uv_timer_start(&listener->sweep, on_sweep, DRAINING_SWEEP_MS, DRAINING_SWEEP_MS);
}

void listener_fini(struct listener *listener)
{
    listener_drain(listener);
    LIST_EACH (connection, &listener->connections, struct connection, link)
        connection_close(connection);
    assert(!listener->bodies.descriptors && !listener->charged_count && !listener->overflow_count);
    uv_close((uv_handle_t *)&listener->sweep, NULL);
}
