/* Reads the requests out of a server's saved output, which is UTF-8 and may have other lines. */
#pragma once

#include "sim/trace.h"

#include <stdbool.h>

enum { LOG_FILE_LINE_BYTES_MAX = 64 << 10 }; /* The rest of a longer line is ignored. */

/* Adds the requests to `trace`, and warns of lines that were lost. The path "-" is standard input.
 * Returns false after logging why if the file cannot be read or takes the trace over a limit. */
bool log_file_read(const char *path, struct trace *trace);
