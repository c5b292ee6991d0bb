#include "base/lines.h"

static bool skips_mark(struct lines *lines, struct bytes mark)
{
    if (lines->unread.size < mark.size || memcmp(lines->unread.data, mark.data, mark.size) != 0)
        return false;
    lines->unread = bytes_after(lines->unread, mark.size);
    return true;
}

void lines_init(struct lines *lines, FILE *stream)
{
    const unsigned char *first = lines->first;

    *lines = (struct lines){.stream = stream};
    size_t size = fread(lines->first, 1, sizeof lines->first, stream);
    lines->unread = (struct bytes){(const char *)first, size};
    lines->is_gzip = first[0] == 0x1f && first[1] == 0x8b;
    if (size < 2 || skips_mark(lines, BYTES("\xef\xbb\xbf")))
        return;
    if (skips_mark(lines, BYTES("\xff\xfe")) || (first[0] && !first[1]))
        lines->encoding = LINES_UTF16_LITTLE;
    else if (skips_mark(lines, BYTES("\xfe\xff")) || (!first[0] && first[1]))
        lines->encoding = LINES_UTF16_BIG;
}

void lines_fini(struct lines *lines)
{
    buffer_fini(&lines->line);
}

static int next_byte(struct lines *lines)
{
    unsigned char byte;
    return bytes_take(&lines->unread, &byte, 1) ? byte : getc_unlocked(lines->stream);
}

static int next_unit(struct lines *lines)
{
    int first = next_byte(lines);
    if (lines->encoding == LINES_UTF8)
        return first;

    int second = next_byte(lines);
    if (second == EOF)
        return EOF;
    return lines->encoding == LINES_UTF16_BIG ? first << 8 | second : second << 8 | first;
}

static void add_unit(struct lines *lines, int unit)
{
    char byte = (char)unit;

    if (lines->encoding != LINES_UTF8 && unit > 0x7f)
        buffer_add_format(&lines->line, "\\u%04x", (unsigned)unit);
    else if (byte) /* A log that was truncated while it was open begins with NULs. */
        buffer_add(&lines->line, BYTES_OF(byte));
}

const char *lines_next(struct lines *lines)
{
    int unit = next_unit(lines);

    if (unit == '\n' && lines->was_return)
        unit = next_unit(lines);
    if (unit == EOF)
        return NULL;
    buffer_clear(&lines->line);
    for (; unit != EOF && unit != '\n' && unit != '\r'; unit = next_unit(lines))
        if (buffer_size(&lines->line) < LINES_BYTES_MAX)
            add_unit(lines, unit);
    lines->was_return = unit == '\r';
    lines->number++;
    buffer_add(&lines->line, BYTES("\0"));
    return buffer_bytes(&lines->line).data;
}
