/* Reads back what telemetry/access_log.c writes, in either format.
 *
 * Whatever a log collector puts in front of a line is passed over, and a line that Docker has
 * wrapped in JSON is unwrapped. */
#pragma once

#include "base/bytes.h"

enum log_line_kind {
    LOG_LINE_REQUEST,
    LOG_LINE_OTHER,   /* Someone else's, or a request that reached no deployment. */
    LOG_LINE_DAMAGED, /* It has some of a request's fields, but cannot be read. */
};

struct log_line {
    char *name;          /* Such as "app/Model", for the caller to free. */
    uint64_t arrived_ns; /* Since 1970. */
    uint64_t run_ns;
};

/* Fills `line` only for a request. */
enum log_line_kind log_line_read(const char *text, struct log_line *line);
