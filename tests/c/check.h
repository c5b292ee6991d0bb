/* cmocka, and seeded choices for tests of properties.
 *
 * Each run has a new seed, which it prints. HOTDESK_SEED=N replays one. */
#pragma once

/* cmocka.h needs these first. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/bytes.h"

/* A test that calls these. Each starts from the seed, so that it can be replayed by itself. */
#define SEEDED_TEST(test) cmocka_unit_test_setup(test, check_seed)
int check_seed(void **state);

/* Evenly from 0 to `limit` - 1. Only the test's own thread may call them. */
uint32_t check_below(size_t limit);
bool check_one_in(uint32_t count);

#define ASSERT_BYTES(actual, expected) check_bytes(actual, expected, __FILE__, __LINE__)
void check_bytes(struct bytes actual, struct bytes expected, const char *file, int line);
