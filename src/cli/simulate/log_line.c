#include "cli/simulate/log_line.h"

#include "base/alloc.h"
#include "base/units.h"

#include <ctype.h>
#include <jansson.h>
#include <stdlib.h>
#include <time.h>

#define DURATION_MAX_MS (30 * 86400e3)
#define BLANKS " \t\r\n"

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

/* Finds `TIME CLIENT "`, and returns the quote. That skips any timestamp in a collector's prefix.
 */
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

/* After the target, the fields are `key=value`, and each value is JSON. */
static enum log_line_kind read_text(const char *quote, uint64_t ended_ns, struct log_line *line)
{
    const char *rest = quote + 1;
    json_t *fields = json_object();

    /* The target is skipped unparsed, because it need not be UTF-8. */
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
        return log_line_read(wrapped, line);
    if (!json_object_get(object, "queue_ms"))
        return LOG_LINE_OTHER;
    if (!time || !read_time(time, &ended_ns))
        return LOG_LINE_DAMAGED;
    return read_fields(object, ended_ns, line);
}

enum log_line_kind log_line_read(const char *text, struct log_line *line)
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
