/* What the fuzz targets share. Each fuzz_NAME.c is a libFuzzer program that defines fuzz_one(), and
 * states what must hold with assert(). tools/fuzz has the seeds. */
#pragma once

#include "base/buffer.h"

#include <assert.h>
#include <jansson.h>

/* Returns whether the input was good enough to reach the checks of what is accepted. A run in which
 * none is fails, since its seeds have gone stale. */
bool fuzz_one(struct bytes input);

/* A target whose inputs are JSON defines this as true, and most mutations then leave them JSON. */
extern bool fuzz_wants_json;

/* Consumes `size` bytes, at most 8. What is missing counts as zeros. */
uint64_t fuzz_take(struct bytes *input, size_t size);

/* Consumes up to the next `stop`, and that too. */
struct bytes fuzz_take_until(struct bytes *input, char stop);

/* Has no character below a space, but for a tab. */
bool fuzz_is_one_line(struct bytes text);

/* By jansson's reckoning. */
bool fuzz_is_utf8(struct bytes text);
