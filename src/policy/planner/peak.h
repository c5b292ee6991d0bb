/* A high-water mark that decays. Pure. Zeroed means "nothing seen".
 *
 * A size is remembered for as long as it has been recurring, so a single spike is soon forgotten
 * and a regular one is not. A size that returns after it was forgotten counts from when it first
 * appeared. The caller chooses the clock: nanoseconds, or a count of requests. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The shortest and longest times for which a size is remembered. */
struct peak_window {
    uint64_t least, most;
};

struct peak_level {
    uint64_t bytes;
    uint64_t first, last; /* When a size close to `bytes` was first and last seen. */
};

struct peak {
    struct peak_level level, forgotten;
    uint64_t since_bytes; /* The largest size since `level.last`. */
};

/* Records a size, and returns the current mark, which is never below `bytes`. */
uint64_t peak_record(struct peak *peak, uint64_t bytes, uint64_t now, struct peak_window memory);
