/* The core's end of a socket to one of its processes. It never blocks.
 *
 * The callbacks run from the loop or from channel_drain(), never from a send, and may close the
 * channel. After `on_broken` nothing more is read, and what is sent is dropped. */
#pragma once

#include "base/list.h"
#include "wire/wire.h"

#include <jansson.h>
#include <uv.h>

struct channel;

struct channel_events {
    void (*on_control)(struct channel *channel, const char *op, json_t *message);
    void (*on_frame)(struct channel *channel, const struct wire_frame *frame);
    void (*on_broken)(struct channel *channel); /* The peer closed, or sent a bad frame. */
    void (*on_closed)(struct channel *channel); /* The channel may now be freed. May be NULL. */
};

struct channel {
    uv_poll_t poll;
    const struct channel_events *events;
    int fd;
    bool is_reading, is_blocked;
    struct buffer input, output;
    uint64_t written_bytes;
    struct list fds; /* Descriptors to pass with frames that are still in `output`. */
};

/* Returns the peer's descriptor, which the caller must close, or a negative errno. */
int channel_open(struct channel *channel, uv_loop_t *loop, const struct channel_events *events);
void channel_close(struct channel *channel);

/* Sends a frame of `head`, then `body`. `fd` is -1 or borrowed. Returns 0 or a negative errno, such
 * as when there is no descriptor to spare; a dead peer is no error. */
int channel_send(struct channel *channel, enum wire_type type, uint64_t id, struct bytes head,
                 struct bytes body, int fd);

/* Sends a control message, as channel_send() does. Takes `message`. */
int channel_send_control(struct channel *channel, json_t *message, int fd);

/* Delivers now whatever the peer has already sent. */
void channel_drain(struct channel *channel);
