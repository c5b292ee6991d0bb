/* A high-water mark that falls again. Pure. Zeroed means "nothing seen".
 *
 * A size is remembered for as long again as it has lasted, so a single peak is soon forgotten and a
 * regular one is not. A size that comes back after it was forgotten has lasted since it first came.
 * The clock is the caller's: nanoseconds, or a count of requests. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The least and the most for which a size is remembered. */
struct peak_memory {
    uint64_t least, most;
};

struct peak_level {
    uint64_t bytes;
    uint64_t first, last; /* When a size near it was seen. */
};

struct peak {
    struct peak_level level, forgotten;
    uint64_t since_bytes; /* The most since `level.last`. */
};

/* Returns the size to reckon with, which is never below `bytes`. */
uint64_t peak_record(struct peak *peak, uint64_t bytes, uint64_t now, struct peak_memory memory);
