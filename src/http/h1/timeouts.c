#include "http/h1/timeouts.h"

#include "http/h1/limits.h"
#include "http/h1/output.h"
#include "http/h1/ws.h"

/* A slow upload keeps only as much reserved room as it would fill in this time. */
#define RESERVATION_NS SECONDS(60)

/* How long a streamed reply's head may be held back for its first piece. */
#define HELD_HEAD_NS SECONDS(1)

/* Waits for the kernel to deliver the reply: input to a closed socket would reset it. */
static void close_once_delivered(struct connection *connection)
{
    if (!progress_undelivered_bytes(connection_fd(connection)) || output_has_stalled(connection))
        connection_close(connection);
}

static void check_idle(struct connection *connection, uint64_t waited_ns, bool is_crowded)
{
    uint64_t limit_ns = connection->listener->keep_alive_ns;

    if (is_crowded && limit_ns != NEVER)
        limit_ns = units_min(limit_ns, TIMEOUTS_CROWDED_NS);
    if (waited_ns > units_max(limit_ns, SECONDS(1)))
        close_once_delivered(connection);
}

static void check_head(struct connection *connection, uint64_t waited_ns, bool is_crowded)
{
    if (waited_ns > TIMEOUTS_HEAD_NS)
        connection_refuse(connection, 408, "The request's headers did not arrive within 30 s.");
    else if (is_crowded && waited_ns > TIMEOUTS_CROWDED_NS)
        connection_refuse(connection, 408,
                          "The server is full, and the request's headers took over 5 s.");
}

static void check_body(struct connection *connection, uint64_t waited_ns, bool is_crowded)
{
    const struct body *body = &connection->parser.body;
    uint64_t age_ns = uv_hrtime() - connection->began_ns;

    if (waited_ns > TIMEOUTS_STALL_NS) {
        connection_refuse(connection, 408, "No more of the request's body arrived for 60 s.");
    } else if (age_ns > TIMEOUTS_CROWDED_NS) {
        uint64_t bytes_per_s = body->size / (age_ns / SECONDS(1));
        uint64_t due_bytes = body->size + bytes_per_s * (RESERVATION_NS / SECONDS(1));
        connection->reserved_bytes = units_min(connection->reserved_bytes, due_bytes);
        if (is_crowded && bytes_per_s < TIMEOUTS_CROWDED_BYTES_PER_S)
            connection_refuse(connection, 408,
                              "The server is full, and the request's body came at under 500 B/s.");
    }
}

static void check_reply(struct connection *connection, uint64_t waited_ns)
{
    if (connection->is_half_closed && connection_was_reset(connection)) {
        connection_close(connection);
    } else if (buffer_size(&connection->writing) && output_has_stalled(connection)) {
        connection->is_aborted = true;
        connection_close(connection);
    } else if (connection->held_head_bytes && waited_ns > HELD_HEAD_NS) {
        connection->held_head_bytes = 0;
        connection_schedule_flush(connection);
    } else if (connection->ws && connection->state == CONNECTION_HANDLING) {
        ws_keep_alive(connection);
    }
}

/* Closes a lingering connection once its client is quiet, or after a time limit: a client that is
 * still sending a refused body reads its answer only afterwards. */
static void check_lingering(struct connection *connection, uint64_t waited_ns)
{
    uint64_t silent_ns = MS(connection_now_ms(connection) - connection->last_input_ms);

    if (connection->listener->is_draining)
        connection_close(connection);
    else if (units_min(silent_ns, waited_ns) > TIMEOUTS_LINGER_NS ||
             waited_ns > TIMEOUTS_LINGER_MAX_NS)
        close_once_delivered(connection);
}

void timeouts_check(struct connection *connection, bool is_crowded)
{
    uint64_t waited_ns = MS(connection_now_ms(connection) - connection->since_ms);

    connection_trim(connection); /* A quiet stream must not keep its largest buffer. */
    limits_count(connection);
    if (connection->is_over_limit && connection->state <= CONNECTION_READING &&
        waited_ns >= TIMEOUTS_OVER_LIMIT_NS) {
        connection_refuse(connection, 503, connection->listener->full_text);
        return;
    }
    switch (connection->state) {
    case CONNECTION_IDLE:
        check_idle(connection, waited_ns, is_crowded);
        break;
    case CONNECTION_READING:
        (connection->parser.has_head ? check_body : check_head)(connection, waited_ns, is_crowded);
        break;
    case CONNECTION_HANDLING:
    case CONNECTION_FLUSHING:
        check_reply(connection, waited_ns);
        break;
    case CONNECTION_LINGERING:
        check_lingering(connection, waited_ns);
        break;
    case CONNECTION_STORING:
    case CONNECTION_CLOSED:
        break;
    }
}
