/* Reads back what telemetry/access_log.c wrote, in either format, from a UTF-8 file. Other lines
 * and a log collector's prefixes are skipped, and a line that Docker has wrapped in JSON is
 * unwrapped. */
#pragma once

#include "sim/trace.h"

#include <stdbool.h>

enum { LOG_FILE_LINE_BYTES_MAX = 64 << 10 }; /* The rest of a longer line is ignored. */

/* Adds the requests to `trace`, and warns of lines that were lost. The path "-" is standard input.
 * Returns false after logging why if the file cannot be read or takes the trace over a limit. */
bool log_file_read(const char *path, struct trace *trace);
