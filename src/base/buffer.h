/* A growing queue of bytes: added at the back, consumed from the front. Zeroed means empty.
 *
 * Adding may move the contents, so a `struct bytes` into a buffer lasts only until then. */
#pragma once

#include "base/bytes.h"

struct buffer {
    char *memory;
    size_t start, end, capacity;
};

void buffer_fini(struct buffer *buffer);

/* Empties the buffer, and frees a large allocation so that one message does not pin memory. */
void buffer_clear(struct buffer *buffer);

/* Makes room for `size` more bytes, and returns where they go. Add to `end` what was written. */
char *buffer_reserve(struct buffer *buffer, size_t size);

void buffer_consume(struct buffer *buffer, size_t size);
void buffer_swap(struct buffer *a, struct buffer *b);
void buffer_add_sized(struct buffer *buffer, struct bytes bytes); /* Prefixes a 32-bit length. */
void buffer_add_decimal(struct buffer *buffer, uint64_t number);
void buffer_add_format(struct buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Adds a duration as milliseconds with three decimals. */
void buffer_add_ms(struct buffer *buffer, uint64_t duration_ns);

/* Adds untrusted bytes, escaped for the inside of a JSON string, which also makes them safe on a
 * terminal. A byte that is not UTF-8 becomes U+FFFD. */
void buffer_add_escaped(struct buffer *buffer, struct bytes bytes);

static inline size_t buffer_size(const struct buffer *buffer)
{
    return buffer->end - buffer->start;
}

static inline struct bytes buffer_bytes(const struct buffer *buffer)
{
    return buffer->memory ? (struct bytes){buffer->memory + buffer->start, buffer_size(buffer)}
                          : BYTES("");
}

static inline void buffer_add(struct buffer *buffer, struct bytes bytes)
{
    if (bytes.size == 0)
        return;
    if (buffer->capacity - buffer->end < bytes.size)
        buffer_reserve(buffer, bytes.size);
    memcpy(buffer->memory + buffer->end, bytes.data, bytes.size);
    buffer->end += bytes.size;
}
