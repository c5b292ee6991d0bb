#include "base/units.h"
#include "check.h"
#include "policy/planner/estimate.h"

static const struct peak_window memory = {5, 100};

/* Records `bytes` at each tick from `now`, and returns the tick at which the peak falls to that. */
static uint64_t falls_at(struct peak *peak, uint64_t bytes, uint64_t now)
{
    while (peak_record(peak, bytes, now, memory) != bytes)
        now++;
    return now;
}

static void a_single_peak_is_soon_forgotten(void **state)
{
    struct peak peak = {0};

    (void)state;
    peak_record(&peak, 10, 0, memory);
    assert_int_equal(peak_record(&peak, 400, 1000, memory), 400);
    assert_int_equal(falls_at(&peak, 10, 1001), 1005);
}

static void a_size_is_remembered_as_long_again_as_it_lasted_up_to_a_limit(void **state)
{
    (void)state;
    for (uint64_t lasted = 40; lasted <= 400; lasted *= 10) {
        struct peak peak = {0};
        for (uint64_t now = 0; now <= lasted; now++)
            peak_record(&peak, now % 4 ? 10 : 400, now, memory);
        assert_int_equal(falls_at(&peak, 10, lasted + 1), lasted + units_min(lasted, 100));
    }
}

static void a_size_that_comes_back_has_lasted_since_it_first_came(void **state)
{
    struct peak peak = {0};

    (void)state;
    peak_record(&peak, 400, 0, memory);
    assert_int_equal(falls_at(&peak, 10, 1), 5);
    peak_record(&peak, 400, 30, memory);
    assert_int_equal(falls_at(&peak, 10, 31), 60);
}

static void the_peak_covers_the_latest_sizes_and_in_the_end_comes_down(void **state)
{
    struct peak peak = {0};
    uint64_t sizes[5] = {0}, now = 0;

    (void)state;
    for (; now < 20000; now++) {
        sizes[now % 5] = check_one_in(20) ? check_below(1000) : check_below(50);
        uint64_t bytes = peak_record(&peak, sizes[now % 5], now, memory);
        for (size_t i = 0; i < COUNT_OF(sizes); i++)
            assert_true(bytes >= sizes[i]);
    }
    assert_true(falls_at(&peak, 0, now) <= now + memory.most + memory.least);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_single_peak_is_soon_forgotten),
        cmocka_unit_test(a_size_is_remembered_as_long_again_as_it_lasted_up_to_a_limit),
        cmocka_unit_test(a_size_that_comes_back_has_lasted_since_it_first_came),
        SEEDED_TEST(the_peak_covers_the_latest_sizes_and_in_the_end_comes_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
