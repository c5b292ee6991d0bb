/* Times are nanoseconds on the monotonic clock, and sizes are bytes. */
#pragma once

#include <stdint.h>

#define MS(count) ((uint64_t)(count) * 1000000)
#define SECONDS(count) ((uint64_t)(count) * 1000000000)
#define NEVER UINT64_MAX

#define KIB(count) ((uint64_t)(count) << 10)
#define MIB(count) ((uint64_t)(count) << 20)
#define GIB(count) ((uint64_t)(count) << 30)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Converts seconds to nanoseconds. About a century or more becomes NEVER. */
static inline uint64_t units_ns(double seconds)
{
    return seconds < 3e9 ? (uint64_t)(seconds * 1e9) : NEVER;
}

static inline double units_seconds(uint64_t ns)
{
    return (double)ns / 1e9;
}

static inline uint64_t units_after(uint64_t time_ns, uint64_t delay_ns)
{
    return delay_ns > NEVER - time_ns ? NEVER : time_ns + delay_ns;
}

static inline uint64_t units_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t units_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

/* Puts uint64_t values in ascending order, for qsort() and bsearch(). */
static inline int units_compare(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* Subtracts, stopping at 0. */
static inline uint64_t units_less(uint64_t amount, uint64_t taken)
{
    return amount > taken ? amount - taken : 0;
}

/* Returns the whole milliseconds that a timer must wait so as not to fire before `due_ns`. */
static inline uint64_t units_ms_until(uint64_t due_ns, uint64_t now_ns)
{
    return due_ns > now_ns ? (due_ns - now_ns) / MS(1) + 1 : 0;
}

/* Returns the plural suffix for a count. */
static inline const char *units_plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

/* Reads "512", "64MiB" or "1.5 GB". Returns 0 or -EINVAL. */
int units_parse_bytes(const char *text, uint64_t *bytes);

struct units_text {
    char text[24];
};

/* Formats a size, such as "1.5 GiB". */
struct units_text units_show_bytes(uint64_t bytes);

/* Formats a duration, such as "0.25 ms" or "1.5 s". */
struct units_text units_show_seconds(double seconds);
