/* Attributes a running server's memory to its parts: the report of docs/memory-report.md.
 *
 * Every process below the server is in exactly one row, except that pages which replicas share are
 * in their deployment's row. So the rows add up to the total, which is the kernel's PSS, or under
 * gVisor an estimate of it. */
#pragma once

#include <jansson.h>

/* Measures the server whose /status this is. Returns NULL after logging an error. */
json_t *memory_accounting_report(json_t *status);
