/* A WebSocket client's bytes. They give the same messages however they are split, text is UTF-8,
 * and no message passes the limit.
 *
 * The first byte is the size of the pieces. */
#include "fuzz.h"
#include "http/h1/frames.h"

enum { MESSAGE_BYTES_MAX = 300 };

struct receiver {
    struct buffer message, transcript;
    enum frame_opcode opcode; /* The type of the current message. */
};

static void on_event(struct receiver *receiver, struct frame_event event)
{
    struct bytes whole = event.data;

    if (event.opcode >= FRAME_CLOSE) {
        assert(event.is_last && whole.size <= FRAME_CONTROL_BYTES_MAX);
        assert(event.opcode != FRAME_CLOSE ||
               (whole.size != 1 && fuzz_is_utf8(bytes_after(whole, 2))));
    } else {
        assert(event.opcode == FRAME_TEXT || event.opcode == FRAME_BINARY);
        assert(!receiver->opcode || receiver->opcode == event.opcode);
        receiver->opcode = event.is_last ? FRAME_CONTINUATION : event.opcode;
        buffer_add(&receiver->message, event.data);
        whole = buffer_bytes(&receiver->message);
        assert(whole.size <= MESSAGE_BYTES_MAX);
        assert(!event.is_last || event.opcode == FRAME_BINARY || fuzz_is_utf8(whole));
    }
    if (!event.is_last)
        return;
    buffer_add_decimal(&receiver->transcript, event.opcode);
    buffer_add_sized(&receiver->transcript, whole);
    if (event.opcode < FRAME_CLOSE)
        buffer_clear(&receiver->message);
}

/* Returns the close code of a fault, if any, and in `transcript` the messages before it. */
static struct bytes decode(struct bytes input, size_t piece_bytes, struct buffer *transcript)
{
    struct frame_decoder decoder = {.message_bytes_max = MESSAGE_BYTES_MAX};
    enum frame_result result = FRAME_NEEDS_MORE;
    struct receiver receiver = {0};
    struct buffer held = {0};
    struct frame_event event;

    for (; input.size && result != FRAME_FAULT; input = bytes_after(input, piece_bytes)) {
        buffer_add(&held, (struct bytes){input.data, units_min(input.size, piece_bytes)});
        while ((result = frame_decode(&decoder, &held, &event)) == FRAME_DECODED)
            on_event(&receiver, event);
        /* It holds back no more than a header and a control frame. */
        assert(result == FRAME_FAULT || buffer_size(&held) < 14 + FRAME_CONTROL_BYTES_MAX);
    }
    buffer_fini(&held);
    buffer_fini(&receiver.message);
    *transcript = receiver.transcript;
    assert(result != FRAME_FAULT || (event.data.size && frame_is_close_payload(event.data)));
    return result == FRAME_FAULT ? (struct bytes){event.data.data, 2} : BYTES("");
}

bool fuzz_one(struct bytes input)
{
    size_t piece_bytes = 1 + fuzz_take(&input, 1) % 32;
    struct buffer whole, split;

    struct bytes fault = decode(input, SIZE_MAX, &whole);
    assert(bytes_equal(decode(input, piece_bytes, &split), fault));
    assert(bytes_equal(buffer_bytes(&whole), buffer_bytes(&split)));

    bool has_any = buffer_size(&whole);
    buffer_fini(&whole);
    buffer_fini(&split);
    return has_any;
}
