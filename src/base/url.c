#include "base/url.h"

void url_split(struct bytes target, struct bytes *path, struct bytes *query)
{
    target = bytes_before(target, '#');
    *path = bytes_before(target, '?');
    *query = bytes_after(target, path->size + 1);
}

static int hex_value(char digit)
{
    if (digit >= '0' && digit <= '9')
        return digit - '0';
    digit |= 0x20;
    return digit >= 'a' && digit <= 'f' ? digit - 'a' + 10 : -1;
}

struct bytes url_decode(struct bytes text, struct buffer *scratch)
{
    if (bytes_before(text, '%').size == text.size)
        return text;

    buffer_clear(scratch);
    for (size_t i = 0; i < text.size; i++) {
        char byte = text.data[i];
        if (byte == '%' && i + 2 < text.size) {
            int high = hex_value(text.data[i + 1]), low = hex_value(text.data[i + 2]);
            if (high >= 0 && low >= 0) {
                byte = (char)(high << 4 | low);
                i += 2;
            }
        }
        buffer_add(scratch, BYTES_OF(byte));
    }
    return buffer_bytes(scratch);
}

void url_encode_path(struct buffer *out, struct bytes path)
{
    for (size_t i = 0; i < path.size; i++) {
        unsigned char byte = (unsigned char)path.data[i];
        if (byte <= ' ' || byte > '~' || strchr("\"#%<>?", byte))
            buffer_add_format(out, "%%%02X", byte);
        else
            buffer_add(out, BYTES_OF(path.data[i]));
    }
}
