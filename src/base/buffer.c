#include "base/buffer.h"

#include "base/alloc.h"
#include "base/utf8.h"

#include <assert.h>
#include <stdlib.h>

enum { FIRST_BYTES = 256, KEPT_BYTES = 16 << 10 };

void buffer_fini(struct buffer *buffer)
{
    free(buffer->memory);
    *buffer = (struct buffer){0};
}

void buffer_clear(struct buffer *buffer)
{
    if (buffer->capacity > KEPT_BYTES)
        buffer_fini(buffer);
    buffer->start = buffer->end = 0;
}

char *buffer_reserve(struct buffer *buffer, size_t size)
{
    size_t used = buffer_size(buffer);

    /* Compact only once half is consumed, so that the cost per byte stays constant. */
    if (buffer->capacity - buffer->end < size && buffer->start > 0 && buffer->start >= used) {
        memmove(buffer->memory, buffer->memory + buffer->start, used);
        buffer->start = 0;
        buffer->end = used;
    }
    if (!buffer->memory || buffer->capacity - buffer->end < size) {
        size_t doubled = buffer->capacity ? 2 * buffer->capacity : FIRST_BYTES;
        buffer->capacity = buffer->end + size > doubled ? buffer->end + size : doubled;
        buffer->memory = alloc_resize(buffer->memory, buffer->capacity);
    }
    return buffer->memory + buffer->end;
}

void buffer_consume(struct buffer *buffer, size_t size)
{
    assert(size <= buffer_size(buffer));
    buffer->start += size;
    if (buffer->start == buffer->end)
        buffer->start = buffer->end = 0;
}

void buffer_swap(struct buffer *a, struct buffer *b)
{
    struct buffer was_a = *a;
    *a = *b;
    *b = was_a;
}

void buffer_add_sized(struct buffer *buffer, struct bytes bytes)
{
    assert(bytes.size <= UINT32_MAX);
    uint32_t size = (uint32_t)bytes.size;
    buffer_add(buffer, BYTES_OF(size));
    buffer_add(buffer, bytes);
}

void buffer_add_decimal(struct buffer *buffer, uint64_t number)
{
    char digits[20];
    size_t first = sizeof digits;
    do {
        digits[--first] = (char)('0' + number % 10);
        number /= 10;
    } while (number);
    buffer_add(buffer, (struct bytes){digits + first, sizeof digits - first});
}

void buffer_add_ms(struct buffer *buffer, uint64_t duration_ns)
{
    uint64_t us = duration_ns / 1000;
    char fraction[] = {'.', (char)('0' + us / 100 % 10), (char)('0' + us / 10 % 10),
                       (char)('0' + us % 10)};
    buffer_add_decimal(buffer, us / 1000);
    buffer_add(buffer, BYTES_OF(fraction));
}

void buffer_add_format(struct buffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text = alloc_vformat(format, arguments);
    va_end(arguments);
    buffer_add(buffer, bytes_from(text));
    free(text);
}

void buffer_add_escaped(struct buffer *buffer, struct bytes bytes)
{
    size_t plain = 0;
    for (size_t i = 0; i < bytes.size; i++) {
        unsigned char byte = (unsigned char)bytes.data[i];
        if (byte >= ' ' && byte < 0x7f && byte != '"' && byte != '\\')
            continue;
        size_t size = utf8_measure(bytes_after(bytes, i));
        bool is_c1_control = size == 2 && byte == 0xc2 && (unsigned char)bytes.data[i + 1] < 0xa0;
        if (size > 1 && !is_c1_control) {
            i += size - 1;
            continue;
        }
        buffer_add(buffer, (struct bytes){bytes.data + plain, i - plain});
        if (is_c1_control)
            byte = (unsigned char)bytes.data[++i];
        buffer_add_format(buffer, byte == '"' || byte == '\\' ? "\\%c" : "\\u%04x",
                          size ? byte : 0xfffd);
        plain = i + 1;
    }
    buffer_add(buffer, bytes_after(bytes, plain));
}
