#include "base/log.h"

#include "base/alloc.h"
#include "base/sink.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PREFIX "hotdesk: "
#define ERROR "error: "

static struct sink *sink;
static void (*listener)(void *context, const char *message);
static void *listener_context;

void log_start(void)
{
    sink = sink_new(STDERR_FILENO);
}

void log_stop(void)
{
    sink_free(sink);
    sink = NULL;
}

void log_tap(void (*tap)(void *context, const char *message), void *context)
{
    listener = tap;
    listener_context = context;
}

__attribute__((format(printf, 2, 0))) static void say(const char *level, const char *format,
                                                      va_list arguments)
{
    char *message = alloc_vformat(format, arguments);
    char *line = alloc_format(PREFIX "%s%s\n", level, message);

    for (char *c = line; *c; c++)
        if (((unsigned char)*c < ' ' && *c != '\n' && *c != '\t') || *c == 0x7f)
            *c = '?';
    if (sink)
        sink_write(sink, bytes_from(line));
    else
        fputs(line, stderr);
    if (listener && strcmp(level, ERROR) != 0) {
        line[strlen(line) - 1] = '\0';
        listener(listener_context, line + strlen(PREFIX));
    }
    free(line);
    free(message);
}

void log_info(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say("", format, arguments);
    va_end(arguments);
}

void log_warning(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say("warning: ", format, arguments);
    va_end(arguments);
}

void log_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(ERROR, format, arguments);
    va_end(arguments);
}
