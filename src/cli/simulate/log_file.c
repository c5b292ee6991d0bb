#include "cli/simulate/log_file.h"

#include "base/alloc.h"
#include "base/bytes.h"
#include "base/log.h"
#include "base/units.h"

#include <ctype.h>
#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <time.h>

#define DURATION_MAX_MS (30 * 86400e3)
#define BLANKS " \t\r\n"

enum log_line_kind {
    LOG_LINE_REQUEST,
    LOG_LINE_OTHER,   /* Not an access log line, or a request that reached no deployment. */
    LOG_LINE_DAMAGED, /* Has some of a request's fields, but cannot be read. */
};

struct log_line {
    char *name;          /* Such as "app/Model", for the caller to free. */
    uint64_t arrived_ns; /* Since 1970. */
    uint64_t run_ns;
};

/* ---- One line ---- */

static enum log_line_kind parse_line(const char *text, struct log_line *line);

/* Returns what follows a time such as 2026-01-31T09:30:00.250Z, or NULL. Some collectors rewrite it
 * with a space, or in their own zone. */
static const char *read_time(const char *text, uint64_t *time_ns)
{
    struct tm parts = {0}, zone = {0};
    uint64_t fraction_ns = 0;

    if (!isdigit((unsigned char)*text) || !(text = strptime(text, "%Y-%m-%d", &parts)) ||
        (*text != 'T' && *text != ' ') || !(text = strptime(text + 1, "%H:%M:%S", &parts)))
        return NULL;
    if (*text == '.')
        for (uint64_t digit_ns = MS(100); isdigit((unsigned char)*++text); digit_ns /= 10)
            fraction_ns += (uint64_t)(*text - '0') * digit_ns;
    text = *text == 'Z' ? text + 1 : strptime(text, "%z", &zone);

    /* These years keep every sum and difference of times within 64 bits. */
    if (!text || parts.tm_year < 2000 - 1900 || parts.tm_year >= 2200 - 1900)
        return NULL;
    *time_ns = SECONDS(timegm(&parts) - zone.tm_gmtoff) + fraction_ns;
    return text;
}

static bool read_duration(const json_t *fields, const char *key, uint64_t *duration_ns)
{
    const json_t *value = json_object_get(fields, key);
    double ms = json_number_value(value);

    if (!json_is_number(value) || ms < 0 || ms > DURATION_MAX_MS)
        return false;
    *duration_ns = (uint64_t)(ms * 1e6 + 0.5);
    return true;
}

static enum log_line_kind read_fields(const json_t *fields, uint64_t ended_ns,
                                      struct log_line *line)
{
    const char *app = json_string_value(json_object_get(fields, "app"));
    const char *deployment = json_string_value(json_object_get(fields, "deployment"));
    uint64_t queue_ns, run_ns;

    if (!app || !deployment || !read_duration(fields, "queue_ms", &queue_ns) ||
        !read_duration(fields, "run_ms", &run_ns))
        return LOG_LINE_DAMAGED;
    if (!*deployment)
        return LOG_LINE_OTHER;
    *line = (struct log_line){alloc_format("%s/%s", app, deployment), ended_ns - run_ns - queue_ns,
                              run_ns};
    return LOG_LINE_REQUEST;
}

/* Reads the JSON value that `*text` begins with, and moves past it. */
static json_t *take_value(const char **text)
{
    json_error_t error;
    json_t *value = json_loads(*text, JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &error);

    if (value)
        *text += error.position;
    return value;
}

/* Finds where a text-format entry starts, `TIME CLIENT "`, which a log collector's own timestamp
 * does not match. Returns a pointer to the quote, or NULL. */
static const char *find_text_entry(const char *text, uint64_t *ended_ns)
{
    for (const char *dash = text; (dash = strchr(dash, '-')); dash++) {
        const char *rest = dash - text >= 4 ? read_time(dash - 4, ended_ns) : NULL;
        if (!rest)
            continue;
        rest += strspn(rest, BLANKS);
        rest += strcspn(rest, BLANKS "\"{");
        rest += strspn(rest, BLANKS);
        if (*rest == '"')
            return rest;
    }
    return NULL;
}

/* Parses a text-format entry: the quoted request, then `key=value` fields whose values are JSON. */
static enum log_line_kind read_text(const char *quote, uint64_t ended_ns, struct log_line *line)
{
    const char *rest = quote + 1;
    json_t *fields = json_object();

    /* The quoted request is skipped unparsed, because it need not be UTF-8. */
    while (*rest && *rest != '"')
        rest += rest[0] == '\\' && rest[1] ? 2 : 1;
    while (*(rest += strspn(rest, BLANKS))) {
        struct bytes key = {rest, strcspn(rest, BLANKS "=")};
        rest += key.size;
        if (*rest != '=')
            continue;
        rest++;
        json_t *value = take_value(&rest);
        if (!strcspn(rest, BLANKS)) /* The value must end at a blank, unlike the 1 in 1,500. */
            json_object_setn(fields, key.data, key.size, value);
        json_decref(value);
    }
    enum log_line_kind kind = read_fields(fields, ended_ns, line);
    json_decref(fields);
    return kind;
}

static enum log_line_kind read_object(const json_t *object, struct log_line *line)
{
    const char *wrapped = json_string_value(json_object_get(object, "log"));
    const char *time = json_string_value(json_object_get(object, "time"));
    uint64_t ended_ns;

    if (wrapped)
        return parse_line(wrapped, line);
    if (!json_object_get(object, "queue_ms"))
        return LOG_LINE_OTHER;
    if (!time || !read_time(time, &ended_ns))
        return LOG_LINE_DAMAGED;
    return read_fields(object, ended_ns, line);
}

/* Parses one line. `line` is filled only for LOG_LINE_REQUEST. */
static enum log_line_kind parse_line(const char *text, struct log_line *line)
{
    if (!strstr(text, "queue_ms"))
        return LOG_LINE_OTHER;

    uint64_t ended_ns;
    const char *brace = strchr(text, '{'), *quote = find_text_entry(text, &ended_ns);
    json_t *object = brace && (!quote || brace < quote) ? take_value(&brace) : NULL;
    enum log_line_kind kind = LOG_LINE_DAMAGED;

    if (object && !strstr(brace, "queue_ms")) /* A second entry means an array, not a line. */
        kind = read_object(object, line);
    else if (!object && quote)
        kind = read_text(quote, ended_ns, line);
    json_decref(object);
    return kind;
}

/* ---- The file ---- */

struct log_file {
    const char *name;
    size_t line_number, damaged_count;
    size_t first_damaged, first_with_nul; /* Line numbers, or 0. */
};

static bool add_entry(struct log_file *file, const char *text, struct trace *trace)
{
    struct log_line line;
    enum log_line_kind kind = parse_line(text, &line);

    if (kind == LOG_LINE_DAMAGED && !file->damaged_count++)
        file->first_damaged = file->line_number;
    if (kind != LOG_LINE_REQUEST)
        return true;

    int error = trace_add(trace, line.name, line.arrived_ns, line.run_ns);
    free(line.name);
    if (error)
        log_error("%s, line %zu: a trace has at most %d %s. Replay a part of the log", file->name,
                  file->line_number, error == -E2BIG ? TRACE_REQUESTS_MAX : TRACE_DEPLOYMENTS_MAX,
                  error == -E2BIG ? "requests" : "deployments");
    return !error;
}

/* Adds each logged request to `trace`. CR and NUL also end a line: apps print to the same stream,
 * so an entry may follow a progress bar or a stray NUL. */
static bool read_lines(struct log_file *file, FILE *stream, struct trace *trace)
{
    static char line[65536 + 1];
    int next;

    /* Skip leading NULs: a log that was truncated while open starts with a hole. */
    while (!(next = getc_unlocked(stream)))
        continue;
    for (next = ungetc(next, stream); next != EOF; file->line_number += next == '\n') {
        int size = 0;
        /* This is getline() with a limit: it reads past the rest of a long line, but keeps none. */
        int matched = fscanf(stream, "%65536[^\r\n]%n%*[^\r\n]", line, &size);
        next = matched == EOF ? EOF : getc_unlocked(stream);
        if (!file->first_with_nul && memchr(line, '\0', (size_t)size))
            file->first_with_nul = file->line_number;
        for (const char *text = line; text < line + size; text += strlen(text) + 1)
            if (!add_entry(file, text, trace))
                return false;
    }
    if (ferror(stream))
        log_error("cannot read %s: %s", file->name, strerror(errno));
    return !ferror(stream);
}

bool log_file_read(const char *path, struct trace *trace)
{
    bool is_stdin = !strcmp(path, "-");
    struct log_file file = {.name = is_stdin ? "standard input" : path, .line_number = 1};
    FILE *stream = is_stdin ? stdin : fopen(path, "r");
    size_t count_before = trace->count;

    if (!stream) {
        log_error("cannot read %s: %s", path, strerror(errno));
        return false;
    }
    bool is_ok = read_lines(&file, stream, trace), has_requests = trace->count > count_before;
    if (!is_stdin)
        fclose(stream);

    if (file.first_with_nul)
        log_write(has_requests ? LOG_WARNING : LOG_ERROR,
                  "%s, line %zu has NUL bytes, as UTF-16 and compressed files do, and requests in "
                  "those forms are not read. Save it as UTF-8, or pipe it through zcat",
                  file.name, file.first_with_nul);
    if (file.damaged_count == 1)
        log_warning("%s, line %zu: left out a request that is cut off or damaged", file.name,
                    file.first_damaged);
    else if (file.damaged_count)
        log_warning("%s: left out %zu requests that are cut off or damaged, the first on line %zu. "
                    "If the file is in another encoding, save it as UTF-8",
                    file.name, file.damaged_count, file.first_damaged);
    else if (is_ok && !has_requests && !file.first_with_nul)
        log_warning("%s has no requests", file.name);
    return is_ok && (has_requests || !file.first_with_nul);
}
