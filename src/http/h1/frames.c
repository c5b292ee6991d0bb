#include "http/h1/frames.h"

enum {
    FINAL = 0x80,
    RESERVED = 0x70,
    OPCODE = 0x0f,
    CONTROL = 0x08,
    MASKED = 0x80,
    LENGTH = 0x7f,
    LENGTH_IN_2 = 126,
    LENGTH_IN_8 = 127,
};

/* ---- Decoding ---- */

static bool add_text(struct utf8 *text, struct bytes bytes)
{
    for (size_t i = 0; i < bytes.size; i++)
        if (!utf8_add(text, (uint8_t)bytes.data[i]))
            return false;
    return true;
}

static bool take_number(struct bytes *from, size_t size, uint64_t *number)
{
    uint8_t digits[8];

    if (!bytes_take(from, digits, size))
        return false;
    *number = 0;
    for (size_t i = 0; i < size; i++)
        *number = *number << 8 | digits[i];
    return true;
}

static bool starts_with_close_code(struct bytes payload)
{
    uint64_t code;
    return take_number(&payload, 2, &code) &&
           ((code >= 1000 && code <= 1003) || (code >= 1007 && code <= 1014) ||
            (code >= 3000 && code <= 4999));
}

bool frame_is_close_payload(struct bytes payload)
{
    struct utf8 text = {0};

    return !payload.size ||
           (payload.size <= FRAME_CONTROL_BYTES_MAX && starts_with_close_code(payload) &&
            add_text(&text, bytes_after(payload, 2)) && !text.missing);
}

static enum frame_result fail(struct frame_event *event, const char *close_payload)
{
    *event = (struct frame_event){FRAME_CLOSE, bytes_from(close_payload), true};
    return FRAME_FAULT;
}

static struct bytes take_unmasked(struct buffer *input, size_t size, uint8_t mask[4])
{
    if (!size)
        return BYTES("");

    uint8_t *data = (uint8_t *)input->memory + input->start, key[8];
    uint64_t word, wide_key;
    size_t i = 0;

    memcpy(key, mask, 4);
    memcpy(key + 4, mask, 4);
    memcpy(&wide_key, key, sizeof key);
    for (; i + sizeof word <= size; i += sizeof word) {
        memcpy(&word, data + i, sizeof word);
        word ^= wide_key;
        memcpy(data + i, &word, sizeof word);
    }
    for (; i < size; i++)
        data[i] ^= key[i % 4];
    memcpy(mask, key + size % 4, 4);
    buffer_consume(input, size);
    return (struct bytes){(const char *)data, size};
}

/* Checks a frame's first two bytes. Returns NULL, or the payload of the close to send. */
static const char *find_fault(const struct frame_decoder *decoder, const uint8_t start[2])
{
    unsigned opcode = start[0] & OPCODE;

    if (start[0] & RESERVED)
        return CLOSE_PROTOCOL_ERROR "A frame uses an extension, and none was agreed.";
    if (!(start[1] & MASKED))
        return CLOSE_PROTOCOL_ERROR "A frame is not masked.";
    if ((opcode > FRAME_BINARY && opcode < FRAME_CLOSE) || opcode > FRAME_PONG)
        return CLOSE_PROTOCOL_ERROR "A frame has an unknown opcode.";
    if (opcode & CONTROL)
        return start[0] & FINAL && (start[1] & LENGTH) <= FRAME_CONTROL_BYTES_MAX
                   ? NULL
                   : CLOSE_PROTOCOL_ERROR "A control frame is fragmented, or over 125 bytes.";
    if (opcode == FRAME_CONTINUATION)
        return decoder->message ? NULL : CLOSE_PROTOCOL_ERROR "A frame continues no message.";
    return decoder->message ? CLOSE_PROTOCOL_ERROR "A message starts inside another." : NULL;
}

/* Reads a data frame's header, or a whole control frame. Consumes nothing if that is partial. */
static enum frame_result begin_frame(struct frame_decoder *decoder, struct buffer *input,
                                     struct frame_event *event)
{
    struct bytes rest = buffer_bytes(input);
    uint8_t start[2];

    if (!bytes_take(&rest, start, sizeof start))
        return FRAME_NEEDS_MORE;
    const char *fault = find_fault(decoder, start);
    if (fault)
        return fail(event, fault);

    unsigned opcode = start[0] & OPCODE;
    uint64_t size = start[1] & LENGTH;
    if ((size >= LENGTH_IN_2 && !take_number(&rest, size == LENGTH_IN_8 ? 8 : 2, &size)) ||
        !bytes_take(&rest, decoder->mask, sizeof decoder->mask) ||
        (opcode & CONTROL && rest.size < size))
        return FRAME_NEEDS_MORE;
    buffer_consume(input, buffer_size(input) - rest.size);

    if (opcode & CONTROL) {
        enum frame_opcode ping_or_pong = opcode == FRAME_PING ? FRAME_PING : FRAME_PONG;
        *event = (struct frame_event){opcode == FRAME_CLOSE ? FRAME_CLOSE : ping_or_pong,
                                      take_unmasked(input, size, decoder->mask), true};
        if (opcode != FRAME_CLOSE || frame_is_close_payload(event->data))
            return FRAME_DECODED;
        return fail(event, starts_with_close_code(event->data) ? CLOSE_BAD_TEXT
                               "The reason for closing is not UTF-8."
                                                               : CLOSE_PROTOCOL_ERROR
                               "The close code is not one that may be sent.");
    }
    if (size > decoder->message_bytes_max - decoder->message_bytes)
        return fail(event, CLOSE_TOO_BIG "A message is larger than the server's limit.");
    if (opcode != FRAME_CONTINUATION)
        decoder->message = opcode == FRAME_TEXT ? FRAME_TEXT : FRAME_BINARY;
    decoder->message_bytes += size;
    decoder->left_bytes = size;
    decoder->is_final = start[0] & FINAL;
    decoder->is_in_frame = true;
    return FRAME_DECODED;
}

enum frame_result frame_decode(struct frame_decoder *decoder, struct buffer *input,
                               struct frame_event *event)
{
    if (!decoder->is_in_frame) {
        enum frame_result result = begin_frame(decoder, input, event);
        if (!decoder->is_in_frame)
            return result;
    }
    size_t size = units_min(decoder->left_bytes, buffer_size(input));
    if (!size && decoder->left_bytes)
        return FRAME_NEEDS_MORE;

    decoder->left_bytes -= size;
    decoder->is_in_frame = decoder->left_bytes > 0;
    *event = (struct frame_event){decoder->message, take_unmasked(input, size, decoder->mask),
                                  decoder->is_final && !decoder->is_in_frame};
    if (event->opcode == FRAME_TEXT &&
        (!add_text(&decoder->text, event->data) || (event->is_last && decoder->text.missing)))
        return fail(event, CLOSE_BAD_TEXT "A text message is not UTF-8.");
    if (event->is_last)
        *decoder = (struct frame_decoder){.message_bytes_max = decoder->message_bytes_max};
    return FRAME_DECODED;
}

/* ---- Encoding ---- */

void frame_add_header(struct buffer *out, enum frame_opcode opcode, bool is_final, uint64_t size)
{
    uint8_t header[10] = {(uint8_t)(opcode | (is_final ? FINAL : 0)), (uint8_t)size};
    size_t digits = 0;

    if (size >= LENGTH_IN_2) {
        header[1] = size > UINT16_MAX ? LENGTH_IN_8 : LENGTH_IN_2;
        digits = size > UINT16_MAX ? 8 : 2;
    }
    for (size_t i = 0; i < digits; i++)
        header[2 + i] = (uint8_t)(size >> 8 * (digits - 1 - i));
    buffer_add(out, (struct bytes){(const char *)header, 2 + digits});
}

/* ---- Keeping alive ---- */

enum keepalive_step keepalive_next(struct keepalive *keepalive, bool is_blocked, uint64_t now_ns)
{
    if (is_blocked)
        keepalive->unanswered = 0;
    if (now_ns < keepalive->since_ns + FRAME_PING_AFTER_NS)
        return KEEPALIVE_WAIT;
    keepalive->since_ns = now_ns;
    return ++keepalive->unanswered > FRAME_UNANSWERED_MAX ? KEEPALIVE_GIVE_UP : KEEPALIVE_PING;
}
