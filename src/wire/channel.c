#include "wire/channel.h"

#include "base/alloc.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    READ_BYTES = 256 << 10,
    KEPT_BYTES = 1 << 20, /* The largest input buffer that is kept. Any reply's frames fit. */
    DRAIN_READS_MAX = 64, /* Far more than a socket holds, to bound a peer that writes on. */
};

struct pending_fd {
    struct list link;
    uint64_t at_byte; /* The value of `written_bytes` at which its frame starts. */
    int fd;
};

static void pending_fd_free(struct pending_fd *pending)
{
    list_remove(&pending->link);
    close(pending->fd);
    free(pending);
}

static void drop_output(struct channel *channel)
{
    buffer_fini(&channel->output);
    LIST_EACH (pending, &channel->fds, struct pending_fd, link)
        pending_fd_free(pending);
}

static void on_poll(uv_poll_t *poll, int error, int events);

static void flush(struct channel *channel)
{
    while (buffer_size(&channel->output)) {
        struct bytes piece = buffer_bytes(&channel->output);
        struct pending_fd *now = NULL;

        /* A descriptor goes with the first byte of a write, so each starts a write of its own. */
        LIST_EACH (pending, &channel->fds, struct pending_fd, link) {
            if (pending->at_byte > channel->written_bytes) {
                piece.size = pending->at_byte - channel->written_bytes;
                break;
            }
            now = pending;
        }
        ssize_t written = wire_write(channel->fd, &piece, 1, now ? now->fd : -1);
        if (written == -EAGAIN)
            break;
        if (written < 0) {
            /* Stop writing. Our reads still get what the peer has sent, and then end-of-file. */
            shutdown(channel->fd, SHUT_RDWR);
            drop_output(channel);
            break;
        }
        if (now)
            pending_fd_free(now);
        channel->written_bytes += (size_t)written;
        buffer_consume(&channel->output, (size_t)written);
    }

    bool is_blocked = buffer_size(&channel->output);
    if (is_blocked != channel->is_blocked)
        uv_poll_start(&channel->poll, UV_READABLE | (is_blocked ? UV_WRITABLE : 0), on_poll);
    channel->is_blocked = is_blocked;
    if (!is_blocked)
        buffer_clear(&channel->output);
}

static void mark_broken(struct channel *channel)
{
    channel->is_reading = false;
    uv_poll_stop(&channel->poll);
    channel->events->on_broken(channel);
}

static void deliver(struct channel *channel, const struct wire_frame *frame)
{
    if (frame->header.type != WIRE_CONTROL) {
        channel->events->on_frame(channel, frame);
        return;
    }
    json_t *message = json_loadb(frame->payload.data, frame->payload.size, 0, NULL);
    const char *op = json_string_value(json_object_get(message, "op"));
    if (op)
        channel->events->on_control(channel, op, message);
    else
        mark_broken(channel);
    json_decref(message);
}

/* Reads once and delivers the whole frames. Returns whether there may be more. */
static bool read_once(struct channel *channel)
{
    ssize_t got = wire_read(channel->fd, &channel->input, READ_BYTES, NULL);
    struct wire_frame frame;
    int found = 0;

    if (got == -EAGAIN)
        return false;
    while (channel->is_reading && (found = wire_next(&channel->input, &frame)) > 0)
        deliver(channel, &frame);
    if (channel->is_reading && (got <= 0 || found < 0))
        mark_broken(channel);
    if (!buffer_size(&channel->input) && channel->input.capacity > KEPT_BYTES)
        buffer_fini(&channel->input);
    return true;
}

void channel_drain(struct channel *channel)
{
    for (int i = 0; i < DRAIN_READS_MAX && channel->is_reading && read_once(channel); i++)
        continue;
}

static void on_poll(uv_poll_t *poll, int error, int events)
{
    struct channel *channel = (struct channel *)poll;

    if (error) {
        channel_drain(channel);
        if (channel->is_reading)
            mark_broken(channel);
        return;
    }
    if (events & UV_WRITABLE)
        flush(channel);
    if (events & UV_READABLE)
        read_once(channel);
}

int channel_open(struct channel *channel, uv_loop_t *loop, const struct channel_events *events)
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return -errno;
    *channel = (struct channel){.events = events, .fd = ends[0], .is_reading = true};
    int error = uv_poll_init(loop, &channel->poll, channel->fd);
    if (error) {
        close(ends[0]);
        close(ends[1]);
        return error;
    }
    list_init(&channel->fds);
    uv_poll_start(&channel->poll, UV_READABLE, on_poll);
    return ends[1];
}

static void on_closed(uv_handle_t *handle)
{
    struct channel *channel = (struct channel *)handle;
    buffer_fini(&channel->input);
    if (channel->events->on_closed)
        channel->events->on_closed(channel);
}

void channel_close(struct channel *channel)
{
    channel->is_reading = false;
    drop_output(channel);
    uv_close((uv_handle_t *)&channel->poll, on_closed);
    close(channel->fd);
}

int channel_send(struct channel *channel, enum wire_type type, uint64_t id, struct bytes head,
                 struct bytes body, int fd)
{
    if (head.size + body.size > WIRE_PAYLOAD_BYTES_MAX)
        return -EMSGSIZE;
    if (!channel->is_reading)
        return 0;
    if (fd >= 0) {
        int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
        if (copy < 0)
            return -errno;
        struct pending_fd *pending = alloc_zeroed(1, sizeof *pending);
        pending->at_byte = channel->written_bytes + buffer_size(&channel->output);
        pending->fd = copy;
        list_append(&channel->fds, &pending->link);
    }

    struct wire_header header = {(uint32_t)(head.size + body.size), (uint16_t)type, 0, id};
    buffer_add(&channel->output, BYTES_OF(header));
    buffer_add(&channel->output, head);
    buffer_add(&channel->output, body);
    if (!channel->is_blocked)
        flush(channel);
    return 0;
}

int channel_send_control(struct channel *channel, json_t *message, int fd)
{
    char *text = json_dumps(message, JSON_COMPACT);
    int error = text ? channel_send(channel, WIRE_CONTROL, 0, bytes_from(text), BYTES(""), fd)
                     : -EILSEQ; /* json_pack() gives NULL for a string that is not UTF-8. */
    free(text);
    json_decref(message);
    return error;
}
