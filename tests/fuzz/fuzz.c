#include "fuzz.h"

#include <stdio.h>
#include <stdlib.h>

static uint64_t run_count, accepted_count;

static void require_some_accepted(void)
{
    if (run_count > 100 && !accepted_count) {
        printf("No input was accepted. Bring this target's seeds up to date.\n");
        fflush(stdout);
        _Exit(1);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!run_count++)
        atexit(require_some_accepted);
    accepted_count += fuzz_one((struct bytes){(const char *)data, size});
    return 0;
}

uint64_t fuzz_take(struct bytes *input, size_t size)
{
    uint64_t number = 0;

    for (size_t i = 0; i < size && i < input->size; i++)
        number |= (uint64_t)(uint8_t)input->data[i] << 8 * i;
    *input = bytes_after(*input, size);
    return number;
}

struct bytes fuzz_take_until(struct bytes *input, char stop)
{
    struct bytes taken = bytes_before(*input, stop);

    *input = bytes_after(*input, taken.size + 1);
    return taken;
}

bool fuzz_is_one_line(struct bytes text)
{
    for (size_t i = 0; i < text.size; i++)
        if ((uint8_t)text.data[i] < ' ' && text.data[i] != '\t')
            return false;
    return true;
}

bool fuzz_is_utf8(struct bytes text)
{
    json_t *string = json_stringn(text.data, text.size);
    bool is_utf8 = string;

    json_decref(string);
    return is_utf8;
}
