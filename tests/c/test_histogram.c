#include "base/histogram.h"
#include "base/units.h"
#include "check.h"

static void a_round_bound_counts_exactly_what_took_at_most_that(void **state)
{
    static const unsigned tenths[] = {10, 25, 50};

    (void)state;
    for (uint64_t decade_ns = 10000; decade_ns <= SECONDS(100); decade_ns *= 10) {
        for (size_t i = 0; i < COUNT_OF(tenths); i++) {
            struct histogram histogram = {0};
            uint64_t bound_ns = decade_ns / 10 * tenths[i];
            for (uint64_t ns = bound_ns - 1; ns <= bound_ns + 1; ns++)
                histogram_record(&histogram, ns);
            assert_int_equal(histogram_count_up_to(&histogram, bound_ns), 2);
        }
    }
}

static void a_quantile_is_within_a_bucket_of_the_truth(void **state)
{
    (void)state;
    for (int round = 0; round < 1000; round++) {
        struct histogram fast = {0}, all = {0};
        uint64_t slow_ns = (uint64_t)(100000 + check_below(100000)) << check_below(22);

        for (int i = 0; i < 90; i++)
            histogram_record(&fast, slow_ns / 4);
        for (int i = 0; i < 10; i++)
            histogram_record(&all, slow_ns);
        histogram_add(&all, &fast);
        assert_in_range(histogram_quantile_ns(&all, 0.5), slow_ns / 5, slow_ns / 4 * 5 / 4);
        assert_in_range(histogram_quantile_ns(&all, 0.99), slow_ns * 4 / 5, slow_ns * 5 / 4);
    }
}

static void nothing_and_extremes_have_a_place(void **state)
{
    struct histogram histogram = {0};

    (void)state;
    assert_int_equal(histogram_quantile_ns(&histogram, 0.5), 0);
    histogram_record(&histogram, 0);
    histogram_record(&histogram, NEVER);
    assert_in_range(histogram_quantile_ns(&histogram, 0.5), 0, 10000);
    assert_int_equal(histogram_quantile_ns(&histogram, 0.99), SECONDS(1000));
    assert_int_equal(histogram_count_up_to(&histogram, SECONDS(1000)), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_round_bound_counts_exactly_what_took_at_most_that),
        SEEDED_TEST(a_quantile_is_within_a_bucket_of_the_truth),
        cmocka_unit_test(nothing_and_extremes_have_a_place),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
