/* Reads back what telemetry/access_log.c wrote, in either format, from a UTF-8 file. It skips other
 * lines, a log collector's prefixes and all of a line beyond 64 KiB, and unwraps Docker's JSON. */
#pragma once

#include "sim/trace.h"

#include <stdbool.h>

/* Adds the requests to `trace`, and warns of lines that were lost. The path "-" is standard input.
 * Returns false after logging why if the file cannot be read or takes the trace over a limit. */
bool log_file_read(const char *path, struct trace *trace);
