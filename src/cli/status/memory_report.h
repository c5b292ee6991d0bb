/* Attributes a running server's memory to its parts: the report of docs/memory-report.md.
 *
 * Every process below the server is in exactly one row, except that pages which replicas share are
 * in their deployment's row. So the rows add up to the total, which is the kernel's PSS, or under
 * gVisor an estimate of it. */
#pragma once

#include <jansson.h>

/* Measures a server's memory, given its /status. Returns NULL after logging an error. */
json_t *memory_report_measure(json_t *status);

/* Prints a memory report as a table, and then what each replica costs. */
void memory_report_print(json_t *report);
