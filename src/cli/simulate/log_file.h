/* Reads the requests out of a server's output, however it was saved: in UTF-8 or UTF-16, with any
 * kind of line ending, among other lines, or cut off. */
#pragma once

#include "sim/trace.h"

#include <stdbool.h>

/* Adds them to `trace`, and warns of lines that were lost. The path "-" is standard input. Returns
 * false, having said why, if the file cannot be read or takes the trace over a limit. */
bool log_file_read(const char *path, struct trace *trace);
