#include "http/h1/output.h"

#include "base/log.h"
#include "http/h1/limits.h"

#include <assert.h>
#include <unistd.h>

/* The most that a reply buffered in a file keeps in memory while it waits for the socket. */
enum { WAITING_PIECE_BYTES = 4 << 10 };

/* ---- The spool ---- */

static uint64_t spool_size(const struct spool *spool)
{
    return spool->end - spool->start;
}

/* Opens the file that buffers the reply, unless it is open. Returns 0 or a negative errno. */
static int open_spool(struct connection *connection)
{
    if (!connection->spool.is_open)
        connection->spool.fd = body_open_file(&connection->listener->bodies);
    connection->spool.is_open = connection->spool.fd >= 0;
    return connection->spool.is_open ? 0 : connection->spool.fd;
}

void output_close_spool(struct connection *connection)
{
    if (!connection->spool.is_open)
        return;
    body_close_file(connection->listener->bodies.loop, connection->spool.fd);
    connection->listener->bodies.descriptors--;
    connection->spool = (struct spool){0};
}

/* Reads up to `size` unsent bytes, which last until the next call. Returns 0 or -errno. */
static int spool_peek(const struct spool *spool, size_t size, struct bytes *piece)
{
    static char shared[256 << 10];

    size = units_min(units_min(size, sizeof shared), spool_size(spool));
    ssize_t got = pread(spool->fd, shared, size, (off_t)spool->start);
    if (got <= 0)
        return got ? -errno : -EIO;
    *piece = (struct bytes){shared, (size_t)got};
    return 0;
}

/* ---- Buffering ---- */

const char *output_start_reply(struct stream *stream, const struct reply_head *head,
                               uint64_t body_bytes)
{
    struct connection *connection = connection_of(stream);
    struct buffer *output = &connection->output;
    size_t size_before = buffer_size(output);

    assert(connection->state == CONNECTION_HANDLING);
    connection->reply.keep_alive = connection->parser.keep_alive && !stream->is_draining &&
                                   !connection->is_over_limit && !connection->lacks_room;
    connection_schedule_flush(connection);
    const char *error = reply_start(&connection->reply, output, stream->request, head, body_bytes);
    if (error)
        return error;
    if (connection->is_half_closed)
        buffer_consume(output, 1);
    stream->status = head->status;
    connection->progress.before_bytes = connection->progress.sent_bytes;

    /* Delay the headers if the body may not fit our buffers: a 503 is clearer than an abort. */
    if (body_bytes == STREAM_SIZE_UNKNOWN && !connection->ws && connection->account &&
        !connection->announced_bytes &&
        store_may_refuse(connection->listener->bodies.store, connection->account))
        connection->held_head_bytes = buffer_size(output) - size_before;
    connection->since_ms = connection_now_ms(connection);
    return NULL;
}

const char *output_send(struct stream *stream, struct bytes body, bool is_last)
{
    struct connection *connection = connection_of(stream);

    assert(connection->state == CONNECTION_HANDLING);
    if (buffer_size(&connection->output) + spool_size(&connection->spool) + body.size >
        STREAM_UNSENT_BYTES_MAX)
        return "more than 2 GiB of it is waiting for the client: stream it";
    if (body.size || is_last)
        connection->held_head_bytes = 0;
    connection->announced_bytes = is_last ? 0 : units_less(connection->announced_bytes, body.size);
    const char *error = reply_add(&connection->reply, &connection->output, body, is_last);
    if (is_last && !error)
        connection_enter(connection, CONNECTION_FLUSHING);
    connection_schedule_flush(connection);
    return error;
}

static bool has_room_for_piece(struct connection *connection, uint64_t size, bool is_last,
                               bool is_repeatable)
{
    struct listener *listener = connection->listener;
    const struct store *store = listener->bodies.store;
    bool has_begun = connection->stream.status && !connection->held_head_bytes;

    limits_measure(listener);
    if (!has_begun && !is_last && !store_fits_paused_piece(store, connection->account, size))
        return false;
    if (size <= BODY_MEMORY_BYTES_MAX && !store_is_crowded(store))
        return true;

    bool fits_file = has_begun
                         ? store_fits_file_growth(store, size)
                         : store_fits_new_file(store, connection->account, connection->held, size);
    if (fits_file && !connection->is_unspooled && !open_spool(connection))
        return true;
    if (!store_fits_unspooled_reply(store, connection->account, size, is_repeatable && !has_begun))
        return false;
    connection->is_unspooled = true;
    return true;
}

bool output_reserve(struct stream *stream, uint64_t size, bool is_last, bool is_repeatable)
{
    struct connection *connection = connection_of(stream);

    if (has_room_for_piece(connection, size, is_last, is_repeatable)) {
        connection->announced_bytes = size;
        connection->paused_bytes = is_last ? 0 : size;
        limits_count(connection);
        return true;
    }
    if (connection->held_head_bytes)
        stream->status = 0;
    connection->output.end -= connection->held_head_bytes;
    connection->held_head_bytes = 0;
    return false;
}

void output_abort(struct stream *stream)
{
    struct connection *connection = connection_of(stream);

    assert(connection->state == CONNECTION_HANDLING);
    connection->is_aborted = true;
    connection->held_head_bytes = connection->announced_bytes = 0;
    connection_enter(connection, CONNECTION_FLUSHING);
    connection_schedule_flush(connection);
}

/* ---- Writing ---- */

uint64_t output_delayed_ns(const struct stream *stream)
{
    const struct connection *connection = connection_of(stream);
    uint64_t current_ms = connection_now_ms(connection) - connection->writing_ms;

    return MS(connection->delayed_ms + (buffer_size(&connection->writing) ? current_ms : 0));
}

bool output_has_stalled(struct connection *connection)
{
    return progress_has_stopped(&connection->progress, connection_fd(connection),
                                uv_stream_get_write_queue_size(&connection->socket.stream),
                                connection->listener->stall_ns, connection_now_ms(connection));
}

static void on_written(uv_write_t *write, int error)
{
    struct connection *connection = CONTAINER_OF(write, struct connection, write);

    connection->delayed_ms += connection_now_ms(connection) - connection->writing_ms;
    connection->write_error = error;
    buffer_clear(&connection->writing);
    connection_schedule_flush(connection);
}

/* Moves a large `output` to the spool file. Failing that, it stays in memory if it fits under
 * `memory_ceiling_bytes`; otherwise the reply is aborted, and an error is returned. */
static int spool_if_large(struct connection *connection)
{
    struct body_pool *pool = &connection->listener->bodies;
    struct bytes output = buffer_bytes(&connection->output);
    bool is_tight = store_is_crowded(pool->store) || spool_size(&connection->spool);

    if (connection->is_unspooled ||
        output.size <= (is_tight ? WAITING_PIECE_BYTES : BODY_MEMORY_BYTES_MAX))
        return 0;
    bool has_room =
        connection->held.reserved_bytes || store_fits_file_growth(pool->store, output.size);
    int error = has_room ? open_spool(connection) : UV_ENOSPC;
    if (!error)
        error = body_write_file(connection->spool.fd, output, connection->spool.end);
    if (!error) {
        connection->spool.end += output.size;
        buffer_clear(&connection->output);
        return 0;
    }
    const struct store_usage *all = &pool->store->held;
    connection->is_unspooled = output.size + connection->announced_bytes > BODY_MEMORY_BYTES_MAX;
    if (all->memory_bytes + all->unspooled_bytes + connection->announced_bytes <=
        pool->store->memory_ceiling_bytes)
        return 0;

    log_error("the reply to request %.*s is cut, since it fits neither memory nor a file: %s. Set "
              "TMPDIR to a folder that has room",
              BYTES_ARGS(connection->parser.request.id), uv_strerror(error));
    connection->is_aborted = true;
    return error;
}

static int write_what_fits(struct connection *connection)
{
    struct spool *spool = &connection->spool;
    struct bytes piece = buffer_bytes(&connection->output);
    int error = spool_size(spool) ? spool_peek(spool, SIZE_MAX, &piece) : 0;

    if (error || !piece.size)
        return error;
    uv_buf_t buffer = uv_buf_init((char *)piece.data, (unsigned)piece.size);
    int written = uv_try_write(&connection->socket.stream, &buffer, 1);
    if (written < 0)
        return written == UV_EAGAIN ? 0 : written;

    connection->progress.sent_bytes += (size_t)written;
    if (spool_size(spool))
        spool->start += (size_t)written;
    else
        buffer_consume(&connection->output, (size_t)written);
    return 0;
}

static int start_write(struct connection *connection)
{
    struct spool *spool = &connection->spool;

    if (spool_size(spool)) {
        struct bytes piece = {0};
        int error = spool_peek(spool, WAITING_PIECE_BYTES, &piece);
        if (error)
            return error;
        buffer_add(&connection->writing, piece);
        spool->start += piece.size;
    } else if (buffer_size(&connection->output) <= WAITING_PIECE_BYTES) {
        /* Copy a small remainder, so that the large buffer can be freed. */
        buffer_add(&connection->writing, buffer_bytes(&connection->output));
        buffer_clear(&connection->output);
    } else {
        buffer_swap(&connection->output, &connection->writing);
    }
    struct bytes waiting = buffer_bytes(&connection->writing);
    uv_buf_t buffer = uv_buf_init((char *)waiting.data, (unsigned)waiting.size);
    connection->progress.sent_bytes += buffer.len;
    connection->progress.moved_ms = connection->writing_ms = connection_now_ms(connection);
    return uv_write(&connection->write, &connection->socket.stream, &buffer, 1, on_written);
}

int output_flush(struct connection *connection)
{
    bool is_writing = buffer_size(&connection->writing);

    if (connection->write_error)
        return connection->write_error;
    if (connection->held_head_bytes)
        return UV_EAGAIN;
    int error = is_writing ? 0 : write_what_fits(connection);
    if (error)
        return error;
    if (!is_writing && !buffer_size(&connection->output) && !spool_size(&connection->spool)) {
        if (!connection->announced_bytes) {
            output_close_spool(connection);
            connection->is_unspooled = false;
        }
        return 0;
    }
    error = spool_if_large(connection);
    if (!error && !is_writing)
        error = start_write(connection);
    return error ? error : UV_EAGAIN;
}
