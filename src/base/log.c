#include "base/log.h"

#include "base/alloc.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static const struct {
    const char *name, *prefix;
} levels[] = {
    [LOG_INFO] = {"info", ""},
    [LOG_WARNING] = {"warning", "warning: "},
    [LOG_ERROR] = {"error", "error: "},
};

static bool is_json;
static void (*redirected)(struct bytes line);
static void (*tapped)(void *context, const char *message);
static void *tapped_context;

void log_redirect(void (*writer)(struct bytes line))
{
    redirected = writer;
}

void log_tap(void (*tap)(void *context, const char *message), void *context)
{
    tapped = tap;
    tapped_context = context;
}

void log_use_json(void)
{
    is_json = true;
}

bool log_is_json(void)
{
    return is_json;
}

void log_add_time(struct buffer *out)
{
    static _Thread_local time_t second; /* The access log calls this for each request. */
    static _Thread_local char second_text[32];
    struct timespec now;
    struct tm parts;

    clock_gettime(CLOCK_REALTIME, &now);
    if (now.tv_sec != second)
        strftime(second_text, sizeof second_text, "%Y-%m-%dT%H:%M:%S.",
                 gmtime_r(&now.tv_sec, &parts));
    second = now.tv_sec;
    long ms = now.tv_nsec / 1000000;
    char rest[] = {(char)('0' + ms / 100), (char)('0' + ms / 10 % 10), (char)('0' + ms % 10), 'Z'};
    buffer_add(out, bytes_from(second_text));
    buffer_add(out, BYTES_OF(rest));
}

void log_add_line(struct buffer *out, enum log_level level, const char *message)
{
    if (!is_json) {
        buffer_add_format(out, "hotdesk: %s%s\n", levels[level].prefix, message);
        return;
    }
    buffer_add(out, BYTES("{\"time\":\""));
    log_add_time(out);
    buffer_add_format(out, "\",\"level\":\"%s\",\"logger\":\"hotdesk\",\"message\":\"",
                      levels[level].name);
    buffer_add_escaped(out, bytes_from(message));
    buffer_add(out, BYTES("\"}\n"));
}

void log_write(enum log_level level, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *message = alloc_vformat(format, arguments);
    va_end(arguments);
    struct buffer line = {0};

    for (char *c = message; *c; c++)
        if (((unsigned char)*c < ' ' && *c != '\n' && *c != '\t') || *c == 0x7f)
            *c = '?';
    log_add_line(&line, level, message);
    if (redirected)
        redirected(buffer_bytes(&line));
    else
        fprintf(stderr, "%.*s", BYTES_ARGS(buffer_bytes(&line)));
    if (tapped && level != LOG_ERROR) {
        alloc_replace(&message, alloc_format("%s%s", levels[level].prefix, message));
        tapped(tapped_context, message);
    }
    buffer_fini(&line);
    free(message);
}
