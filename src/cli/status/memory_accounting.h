/* Whose a running server's memory is: the report that docs/memory-report.md describes.
 *
 * Every process below the server is in exactly one row, but for the pages that replicas share,
 * which are in their deployment's. So the rows add up to the total, which is the kernel's PSS, or
 * under gVisor an estimate of it. */
#pragma once

#include <jansson.h>

/* Weighs the server whose /status this is. Returns NULL after logging why it cannot. */
json_t *memory_accounting_report(json_t *status);
