#include "cli/log_file.h"

#include "base/buffer.h"
#include "base/log.h"
#include "cli/log_line.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

/* Far more than a line of ours. The rest of a longer one is passed over. */
enum { LINE_BYTES_MAX = 64 << 10 };

enum encoding { UTF8, UTF16_LITTLE, UTF16_BIG };

struct log_file {
    const char *name;
    FILE *stream;
    enum encoding encoding;
    unsigned char first[2]; /* The bytes that showed the encoding, */
    struct bytes unread;    /* and what is left of them. */
    bool was_return;

    struct buffer line;
    size_t line_number, damaged_count, first_damaged;
};

static int next_byte(struct log_file *file)
{
    unsigned char byte;
    return bytes_take(&file->unread, &byte, 1) ? byte : getc_unlocked(file->stream);
}

static int next_unit(struct log_file *file)
{
    int first = next_byte(file);
    if (file->encoding == UTF8)
        return first;

    int second = next_byte(file);
    if (second == EOF)
        return EOF;
    return file->encoding == UTF16_BIG ? first << 8 | second : second << 8 | first;
}

static void add_unit(struct log_file *file, int unit)
{
    char byte = (char)unit;

    /* Beyond ASCII, only what is inside JSON strings matters, and their escapes are UTF-16. */
    if (file->encoding != UTF8 && unit > 0x7f)
        buffer_add_format(&file->line, "\\u%04x", (unsigned)unit);
    else if (byte) /* A log that was truncated while it was open begins with NULs. */
        buffer_add(&file->line, BYTES_OF(byte));
}

/* Returns NULL at the end. */
static const char *next_line(struct log_file *file)
{
    int unit = next_unit(file);

    if (unit == '\n' && file->was_return)
        unit = next_unit(file);
    if (unit == EOF)
        return NULL;
    buffer_clear(&file->line);
    for (; unit != EOF && unit != '\n' && unit != '\r'; unit = next_unit(file))
        if (buffer_size(&file->line) < LINE_BYTES_MAX)
            add_unit(file, unit);
    file->was_return = unit == '\r';
    file->line_number++;
    buffer_add(&file->line, BYTES("\0"));
    return buffer_bytes(&file->line).data;
}

/* Logs begin with ASCII or a byte order mark, so two bytes tell. */
static bool find_encoding(struct log_file *file)
{
    const unsigned char *first = file->first;

    file->unread = (struct bytes){(const char *)first, fread(file->first, 1, 2, file->stream)};
    if (first[0] == 0x1f && first[1] == 0x8b) {
        log_error("%s is compressed. Pipe it in: zcat FILE | hotdesk simulate -", file->name);
        return false;
    }
    if ((first[0] == 0xff && first[1] == 0xfe) || (first[0] && !first[1]))
        file->encoding = UTF16_LITTLE;
    else if ((first[0] == 0xfe && first[1] == 0xff) || (!first[0] && first[1]))
        file->encoding = UTF16_BIG;
    return true;
}

static bool add_request(const struct log_file *file, struct log_line *line, struct trace *trace)
{
    int error = trace_add(trace, line->name, line->arrived_ns, line->run_ns);

    free(line->name);
    if (error)
        log_error("%s, line %zu: a trace has at most %d %s. Replay a part of the log", file->name,
                  file->line_number, error == -E2BIG ? TRACE_REQUESTS_MAX : TRACE_DEPLOYMENTS_MAX,
                  error == -E2BIG ? "requests" : "deployments");
    return !error;
}

static bool read_lines(struct log_file *file, struct trace *trace)
{
    for (const char *text; (text = next_line(file));) {
        struct log_line line;
        enum log_line_kind kind = log_line_read(text, &line);

        if (kind == LOG_LINE_REQUEST && !add_request(file, &line, trace))
            return false;
        if (kind == LOG_LINE_DAMAGED && !file->damaged_count++)
            file->first_damaged = file->line_number;
    }
    if (ferror(file->stream)) {
        log_error("cannot read %s: %s", file->name, strerror(errno));
        return false;
    }
    if (file->damaged_count == 1)
        log_warning("%s, line %zu: left out a request that is cut off or damaged", file->name,
                    file->first_damaged);
    else if (file->damaged_count)
        log_warning("%s: left out %zu requests that are cut off or damaged, the first on line %zu",
                    file->name, file->damaged_count, file->first_damaged);
    return true;
}

bool log_file_read(const char *path, struct trace *trace)
{
    bool is_stdin = !strcmp(path, "-");
    struct log_file file = {.name = is_stdin ? "standard input" : path,
                            .stream = is_stdin ? stdin : fopen(path, "r")};

    if (!file.stream) {
        log_error("cannot read %s: %s", path, strerror(errno));
        return false;
    }
    bool is_read = find_encoding(&file) && read_lines(&file, trace);
    buffer_fini(&file.line);
    if (!is_stdin)
        fclose(file.stream);
    return is_read;
}
