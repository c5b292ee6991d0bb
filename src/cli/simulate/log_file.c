#include "cli/simulate/log_file.h"

#include "base/log.h"
#include "base/units.h"
#include "cli/simulate/log_line.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

struct log_file {
    const char *name;
    size_t line_number, damaged_count;
    size_t first_damaged, first_with_nul; /* Line numbers, or 0. */
};

static bool add_entry(struct log_file *file, const char *text, struct trace *trace)
{
    struct log_line line;
    enum log_line_kind kind = log_line_read(text, &line);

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

/* Apps print to the same stream, so a request may follow a progress bar's CR or a stray NUL. */
static bool add_line(struct log_file *file, char *line, size_t size, struct trace *trace)
{
    bool is_ok = true;

    if (!file->first_with_nul && strlen(line) < size)
        file->first_with_nul = file->line_number;
    for (size_t start = 0, length; is_ok && start < size; start += length + 1) {
        length = strcspn(line + start, "\r\n");
        line[start + units_min(length, LOG_FILE_LINE_BYTES_MAX)] = '\0';
        is_ok = add_entry(file, line + start, trace);
    }
    return is_ok;
}

static bool read_lines(struct log_file *file, FILE *stream, struct trace *trace)
{
    char *line = NULL;
    size_t capacity = 0;
    bool is_ok = true;
    int first;

    /* A log that was truncated while open starts with a hole of NULs, which may not fit in memory.
     */
    while (!(first = getc_unlocked(stream)))
        file->first_with_nul = 1;
    if (ungetc(first, stream) != EOF)
        file->first_with_nul = 0; /* Text follows the hole, so nothing was lost. */
    for (ssize_t size; is_ok && (size = getline(&line, &capacity, stream)) > 0; file->line_number++)
        is_ok = add_line(file, line, (size_t)size, trace);
    if (is_ok && !feof(stream))
        log_error("cannot read %s: %s", file->name, strerror(errno));
    free(line);
    return is_ok && feof(stream);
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
    return is_ok && (has_requests || !file.first_with_nul);
}
