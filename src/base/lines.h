/* The lines of a text file as people save it: in UTF-8 or UTF-16, with or without a byte-order
 * mark, and with any system's line ends. The text must begin with ASCII or with such a mark.
 *
 * NULs are dropped. In UTF-16, whatever is beyond ASCII comes as JSON's escapes. */
#pragma once

#include "base/buffer.h"

#include <stdio.h>

enum { LINES_BYTES_MAX = 64 << 10 }; /* The rest of a longer line is passed over. */

struct lines {
    FILE *stream;
    size_t number; /* Of the last line returned, from 1. */
    bool is_gzip;

    enum { LINES_UTF8, LINES_UTF16_LITTLE, LINES_UTF16_BIG } encoding;
    unsigned char first[3]; /* The bytes that showed the encoding, */
    struct bytes unread;    /* and what is left of them. */
    bool was_return;
    struct buffer line;
};

void lines_init(struct lines *lines, FILE *stream);
void lines_fini(struct lines *lines);

/* The line lasts until the next call. Returns NULL at the end, or if the stream has an error. */
const char *lines_next(struct lines *lines);
