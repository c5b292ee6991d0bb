/* Reads back what telemetry/access_log.c writes, in either format.
 *
 * Any prefix that a log collector has added to a line is skipped, and a line that Docker has
 * wrapped in JSON is unwrapped. */
#pragma once

#include "base/bytes.h"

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

/* Parses one line. `line` is filled only for LOG_LINE_REQUEST. */
enum log_line_kind log_line_read(const char *text, struct log_line *line);
