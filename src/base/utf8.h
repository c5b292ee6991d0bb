/* An incremental UTF-8 validator. */
#pragma once

#include "base/bytes.h"

/* The position within a character. Zeroed means between characters. */
struct utf8 {
    uint8_t missing, low, high; /* Bytes to come, and the range of the next. */
};

/* Returns whether `byte` may come next. The narrow ranges rule out overlong forms, surrogates and
 * what is beyond U+10FFFF. */
static inline bool utf8_add(struct utf8 *text, uint8_t byte)
{
    if (text->missing) {
        if (byte < text->low || byte > text->high)
            return false;
        *text = (struct utf8){(uint8_t)(text->missing - 1), 0x80, 0xbf};
    } else if (byte < 0xc2 || byte > 0xf4) {
        return byte < 0x80;
    } else if (byte <= 0xdf) {
        *text = (struct utf8){1, 0x80, 0xbf};
    } else if (byte <= 0xef) {
        *text = (struct utf8){2, byte == 0xe0 ? 0xa0 : 0x80, byte == 0xed ? 0x9f : 0xbf};
    } else {
        *text = (struct utf8){3, byte == 0xf0 ? 0x90 : 0x80, byte == 0xf4 ? 0x8f : 0xbf};
    }
    return true;
}

/* Returns the size of the first character of `bytes`, or 0 if that is not valid UTF-8. */
static inline size_t utf8_measure(struct bytes bytes)
{
    struct utf8 text = {0};

    for (size_t i = 0; i < bytes.size && utf8_add(&text, (uint8_t)bytes.data[i]); i++)
        if (!text.missing)
            return i + 1;
    return 0;
}
