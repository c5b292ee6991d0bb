#include "base/log.h"

#include "base/alloc.h"
#include "base/sink.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static struct sink *sink;

void log_start(void)
{
    sink = sink_new(STDERR_FILENO);
}

void log_stop(void)
{
    sink_free(sink);
    sink = NULL;
}

__attribute__((format(printf, 2, 0))) static void say(const char *level, const char *format,
                                                      va_list arguments)
{
    char *message = alloc_vformat(format, arguments);
    char *line = alloc_format("hotdesk: %s%s\n", level, message);

    for (char *c = line; *c; c++)
        if (((unsigned char)*c < ' ' && *c != '\n' && *c != '\t') || *c == 0x7f)
            *c = '?';
    if (sink)
        sink_write(sink, bytes_from(line));
    else
        fputs(line, stderr);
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
    say("error: ", format, arguments);
    va_end(arguments);
}
