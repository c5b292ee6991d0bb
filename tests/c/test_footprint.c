#include "base/units.h"
#include "check.h"
#include "policy/planner/footprint.h"

struct life {
    struct footprint footprint;
    uint64_t now_ns;
};

static void serve(struct life *life, uint64_t own_bytes)
{
    life->footprint.started++;
    life->footprint.answered++;
    life->now_ns += MS(100);
    footprint_observe(&life->footprint, own_bytes, life->now_ns);
}

static void growth_that_levels_off_is_what_any_copy_needs(void **state)
{
    struct life life = {0};

    (void)state;
    footprint_observe(&life.footprint, MIB(10), 0);
    assert_false(life.footprint.is_warm);
    for (int i = 0; i < 100; i++)
        serve(&life, i < 50 ? MIB(300) : MIB(500));
    assert_true(life.footprint.is_warm);
    assert_int_equal(life.footprint.normal_bytes, MIB(500));
    assert_int_equal(footprint_leaked_bytes(&life.footprint), 0);
}

static void growth_that_goes_on_is_a_leak(void **state)
{
    struct life life = {0};

    (void)state;
    for (uint64_t i = 1; i <= 100; i++)
        serve(&life, MIB(100 + 5 * i));
    assert_int_equal(life.footprint.normal_bytes, MIB(120));
    assert_int_equal(footprint_leaked_bytes(&life.footprint), MIB(480));

    serve(&life, MIB(100));
    serve(&life, MIB(150));
    assert_int_equal(footprint_leaked_bytes(&life.footprint), 0); /* All the growth was freed. */
}

static void memory_is_kept_once_it_has_outlasted_the_requests_that_ran_beside_it(void **state)
{
    struct footprint footprint = {.loaded_bytes = MIB(10)};

    (void)state;
    footprint_observe(&footprint, MIB(10), MS(1));
    footprint.busy_since_ns = MS(2);
    footprint_observe(&footprint, MIB(500), MS(3));
    footprint_observe(&footprint, MIB(500), MS(4));
    assert_int_equal(footprint.kept_bytes, MIB(10));

    footprint.busy_since_ns = MS(5); /* A request is always running. */
    footprint_observe(&footprint, MIB(30), MS(6));
    assert_int_equal(footprint.kept_bytes, MIB(30));
}

static void one_long_request_that_keeps_growing_is_no_leak(void **state)
{
    struct footprint footprint = {0};

    (void)state;
    footprint_observe(&footprint, MIB(10), 0);
    footprint.started = footprint.busy_since_ns = 1;
    for (uint64_t i = 1; i <= 30; i++) {
        footprint_observe(&footprint, MIB(50 * i), MS(100 * i));
        assert_int_equal(footprint.is_warm, i > 21); /* 2 s after the first reading. */
    }
    assert_int_equal(footprint_leaked_bytes(&footprint), 0);
}

static void a_replica_first_seen_during_a_request_is_not_yet_warm(void **state)
{
    struct footprint footprint = {.started = 1};

    (void)state;
    footprint_observe(&footprint, MIB(10), SECONDS(100));
    assert_false(footprint.is_warm);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(growth_that_levels_off_is_what_any_copy_needs),
        cmocka_unit_test(growth_that_goes_on_is_a_leak),
        cmocka_unit_test(memory_is_kept_once_it_has_outlasted_the_requests_that_ran_beside_it),
        cmocka_unit_test(one_long_request_that_keeps_growing_is_no_leak),
        cmocka_unit_test(a_replica_first_seen_during_a_request_is_not_yet_warm),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
