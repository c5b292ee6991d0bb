/* A replica's bytes, through a real channel. It delivers the frames that were sent, in order and up
 * to the first that is nonsense, and then breaks exactly once.
 *
 * The first byte is the size of the pieces. */
#include "base/units.h"
#include "fuzz.h"
#include "wire/channel.h"

#include <unistd.h>

struct peer {
    struct channel channel;
    struct bytes undelivered;
    unsigned frames, breaks, closes;
};

/* An independent reading of the next frame. Returns false if there is none that makes sense. */
static bool take_frame(struct bytes *input, struct wire_frame *frame, json_t **message)
{
    *message = NULL;
    if (!bytes_take(input, &frame->header, sizeof frame->header) ||
        input->size < frame->header.size)
        return false;
    frame->payload = (struct bytes){input->data, frame->header.size};
    *input = bytes_after(*input, frame->header.size);
    if (frame->header.type != WIRE_CONTROL)
        return true;
    *message = json_loadb(frame->payload.data, frame->payload.size, 0, NULL);
    return json_is_string(json_object_get(*message, "op"));
}

static json_t *expect_frame(struct peer *peer, struct wire_frame *frame)
{
    json_t *message;
    bool was_sent = take_frame(&peer->undelivered, frame, &message);

    assert(was_sent && !peer->breaks);
    peer->frames++;
    return message;
}

static void on_control(struct channel *channel, const char *op, json_t *message)
{
    json_t *sent = expect_frame((struct peer *)channel, &(struct wire_frame){0});

    assert(json_equal(sent, message) &&
           !strcmp(op, json_string_value(json_object_get(sent, "op"))));
    json_decref(sent);
}

static void on_frame(struct channel *channel, const struct wire_frame *frame)
{
    struct wire_frame sent;
    json_t *message = expect_frame((struct peer *)channel, &sent);

    assert(!message && bytes_equal(BYTES_OF(sent.header), BYTES_OF(frame->header)));
    assert(bytes_equal(sent.payload, frame->payload));
}

static void on_broken(struct channel *channel)
{
    ((struct peer *)channel)->breaks++;
}

static void on_closed(struct channel *channel)
{
    ((struct peer *)channel)->closes++;
}

bool fuzz_one(struct bytes input)
{
    static const struct channel_events events = {on_control, on_frame, on_broken, on_closed};
    size_t piece_bytes = 7 + fuzz_take(&input, 1);
    struct peer peer = {.undelivered = input};

    int fd = channel_open(&peer.channel, uv_default_loop(), &events);
    for (; input.size && !peer.breaks; input = bytes_after(input, piece_bytes)) {
        int error = wire_send(fd, &(struct bytes){input.data, units_min(input.size, piece_bytes)},
                              1, false);
        assert(!error);
        channel_drain(&peer.channel);
    }
    close(fd);
    channel_drain(&peer.channel);
    channel_close(&peer.channel);
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);

    json_t *message;
    bool is_one_left = take_frame(&peer.undelivered, &(struct wire_frame){0}, &message);
    json_decref(message);
    assert(!is_one_left && peer.breaks == 1 && peer.closes == 1);
    return peer.frames;
}
