/* Lets libFuzzer steer by GCC's coverage, so that the fuzzers need no second compiler.
 *
 * Clang counts edges inline. GCC only calls a function from each block, and libFuzzer's own version
 * of that refuses to run. So the linker sends the calls here, and we count each pair of successive
 * blocks in the section that libFuzzer reads for extra counters. */
#include <stdint.h>

enum { COUNTERS = 1 << 13 };

__attribute__((section("__libfuzzer_extra_counters"), aligned(64))) uint8_t counters[COUNTERS];

__attribute__((no_sanitize("address", "undefined"))) void __wrap___sanitizer_cov_trace_pc(void)
{
    static uint64_t last;
    /* Relative, so that it is the same wherever the program is loaded. */
    uint64_t block = (uintptr_t)__builtin_return_address(0) - (uintptr_t)counters;

    block = block * UINT64_C(0x9e3779b97f4a7c15) >> 40;
    counters[(block ^ last) % COUNTERS]++;
    last = block >> 1;
}

/* Only GCC reports comparisons of floating-point numbers. */
void __sanitizer_cov_trace_cmpf(float a, float b)
{
    (void)a, (void)b;
}

void __sanitizer_cov_trace_cmpd(double a, double b)
{
    (void)a, (void)b;
}
