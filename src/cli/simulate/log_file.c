#include "cli/simulate/log_file.h"

#include "base/lines.h"
#include "base/log.h"
#include "cli/simulate/log_line.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

struct log_file {
    const char *name;
    struct lines lines;
    size_t damaged_count, first_damaged;
};

static bool add_request(const struct log_file *file, struct log_line *line, struct trace *trace)
{
    int error = trace_add(trace, line->name, line->arrived_ns, line->run_ns);

    free(line->name);
    if (error)
        log_error("%s, line %zu: a trace has at most %d %s. Replay a part of the log", file->name,
                  file->lines.number, error == -E2BIG ? TRACE_REQUESTS_MAX : TRACE_DEPLOYMENTS_MAX,
                  error == -E2BIG ? "requests" : "deployments");
    return !error;
}

static bool read_lines(struct log_file *file, struct trace *trace)
{
    for (const char *text; (text = lines_next(&file->lines));) {
        struct log_line line;
        enum log_line_kind kind = log_line_read(text, &line);

        if (kind == LOG_LINE_REQUEST && !add_request(file, &line, trace))
            return false;
        if (kind == LOG_LINE_DAMAGED && !file->damaged_count++)
            file->first_damaged = file->lines.number;
    }
    if (ferror(file->lines.stream)) {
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
    struct log_file file = {.name = is_stdin ? "standard input" : path};
    FILE *stream = is_stdin ? stdin : fopen(path, "r");

    if (!stream) {
        log_error("cannot read %s: %s", path, strerror(errno));
        return false;
    }
    lines_init(&file.lines, stream);
    if (file.lines.is_gzip)
        log_error("%s is compressed. Pipe it in: zcat FILE | hotdesk simulate -", file.name);
    bool is_read = !file.lines.is_gzip && read_lines(&file, trace);
    lines_fini(&file.lines);
    if (!is_stdin)
        fclose(stream);
    return is_read;
}
