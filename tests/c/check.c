#include "check.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static uint64_t generator;

int check_seed(void **state)
{
    const char *chosen = getenv("HOTDESK_SEED");
    static uint64_t seed;

    (void)state;
    if (!seed)
        seed = chosen ? strtoull(chosen, NULL, 10) : (uint64_t)time(NULL) * (uint64_t)getpid();
    print_message("HOTDESK_SEED=%" PRIu64 "\n", seed);
    generator = seed;
    return 0;
}

/* Knuth's linear congruential generator, of which only the high bits are good. */
uint32_t check_below(size_t limit)
{
    generator = generator * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)((generator >> 32) * limit >> 32);
}

bool check_one_in(uint32_t count)
{
    return check_below(count) == 0;
}

void check_bytes(struct bytes actual, struct bytes expected, const char *file, int line)
{
    if (!bytes_equal(actual, expected)) {
        print_error("\"%.*s\" is not \"%.*s\"\n", BYTES_ARGS(actual), BYTES_ARGS(expected));
        _fail(file, line);
    }
}
