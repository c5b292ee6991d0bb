#include "http/h1/output.h"

#include "base/log.h"

/* All that a spooled reply keeps in memory while it waits for the socket. */
enum { WAITING_PIECE_BYTES = 4 << 10 };

static void on_written(uv_write_t *write, int error)
{
    struct connection *connection = CONTAINER_OF(write, struct connection, write);

    connection->delayed_ms += uv_now(connection->socket.handle.loop) - connection->writing_ms;
    buffer_clear(&connection->writing);
    if (error)
        connection_close(connection);
    else if (connection->state != CONNECTION_CLOSED)
        connection_schedule_flush(connection);
}

static uv_buf_t as_uv(struct bytes bytes)
{
    return (uv_buf_t){.base = (char *)bytes.data, .len = bytes.size};
}

/* Where no file can be had, the reply stays in memory for as long as the machine can bear it. */
static int spool_if_large(struct connection *connection)
{
    struct body_pool *pool = &connection->group->bodies;
    struct bytes output = buffer_bytes(&connection->output);
    bool is_tight = store_is_crowded(pool->store) || spool_size(&connection->spool);

    if (connection->is_unspooled ||
        output.size <= (is_tight ? WAITING_PIECE_BYTES : BODY_MEMORY_BYTES_MAX))
        return 0;
    bool has_room = connection->held.promised_bytes || store_extends_file(pool->store, output.size);
    int error = has_room ? spool_open(&connection->spool, pool) : UV_ENOSPC;
    if (!error)
        error = spool_add(&connection->spool, output);
    if (!error) {
        buffer_clear(&connection->output);
        return 0;
    }
    const struct store_usage *all = &pool->store->held;
    connection->is_unspooled = output.size + connection->coming_bytes > BODY_MEMORY_BYTES_MAX;
    if (all->memory_bytes + all->unspooled_bytes + connection->coming_bytes <=
        pool->store->memory_ceiling_bytes)
        return 0;

    log_error("the reply to request %.*s is cut, since it fits neither memory nor a file: %s. Set "
              "TMPDIR to a folder that has room",
              BYTES_ARGS(request_id_bytes(&connection->parser.request.id)), uv_strerror(error));
    connection->is_cut = true;
    return error;
}

static int write_what_fits(struct connection *connection)
{
    struct spool *spool = &connection->spool;
    struct bytes piece = buffer_bytes(&connection->output);
    int error = spool_size(spool) ? spool_peek(spool, SPOOL_PIECE_BYTES, &piece) : 0;

    if (error || !piece.size)
        return error;
    uv_buf_t buffer = as_uv(piece);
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
        struct bytes piece;
        int error = spool_peek(spool, WAITING_PIECE_BYTES, &piece);
        if (error)
            return error;
        buffer_add(&connection->writing, piece);
        spool->start += piece.size;
    } else if (buffer_size(&connection->output) <= WAITING_PIECE_BYTES) {
        /* The end of a large piece must not keep the room of all of it. */
        buffer_add(&connection->writing, buffer_bytes(&connection->output));
        buffer_clear(&connection->output);
    } else {
        buffer_swap(&connection->output, &connection->writing);
    }
    uv_buf_t buffer = as_uv(buffer_bytes(&connection->writing));
    connection->was_delayed = true;
    connection->progress.sent_bytes += buffer.len;
    connection->progress.moved_ms = connection->writing_ms = uv_now(connection->socket.handle.loop);
    return uv_write(&connection->write, &connection->socket.stream, &buffer, 1, on_written);
}

int output_flush(struct connection *connection)
{
    bool is_writing = buffer_size(&connection->writing);

    if (connection->withheld_bytes)
        return UV_EAGAIN;
    int error = is_writing ? 0 : write_what_fits(connection);
    if (error)
        return error;
    if (!is_writing && !buffer_size(&connection->output) && !spool_size(&connection->spool)) {
        if (!connection->coming_bytes) {
            spool_close(&connection->spool, &connection->group->bodies);
            connection->is_unspooled = false;
        }
        return 0;
    }
    error = spool_if_large(connection);
    if (!error && !is_writing)
        error = start_write(connection);
    return error ? error : UV_EAGAIN;
}
