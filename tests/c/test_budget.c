#include "base/units.h"
#include "check.h"
#include "policy/memory/budget.h"

static bool scan(struct budget *budget, uint64_t mib, bool saw_exit, uint64_t now_s)
{
    return budget_record(budget, (struct budget_reading){MIB(mib), MIB(mib), saw_exit},
                         SECONDS(now_s));
}

static void another_programs_memory_is_believed_at_the_third_scan(void **state)
{
    struct budget budget = {0};

    (void)state;
    assert_false(scan(&budget, 900, false, 0));
    assert_true(scan(&budget, 500, false, 1));
    assert_true(scan(&budget, 100, false, 2));
    assert_int_equal(budget.bytes, MIB(900));
    assert_false(scan(&budget, 500, false, 3));
    assert_int_equal(budget.bytes, MIB(500));

    scan(&budget, 900, false, 4);
    assert_int_equal(budget.bytes, MIB(900));
}

static void scans_in_quick_succession_or_during_an_exit_lower_nothing(void **state)
{
    struct budget budget = {0};

    (void)state;
    scan(&budget, 900, false, 0);
    for (uint64_t now_s = 1; now_s < 60; now_s++)
        assert_true(scan(&budget, 100, true, now_s));
    for (int i = 0; i < 10; i++)
        assert_true(scan(&budget, 100, false, 60));
    assert_int_equal(budget.bytes, MIB(900));
}

static void a_range_that_has_the_truth_in_it_moves_nothing(void **state)
{
    struct budget budget = {0};

    (void)state;
    scan(&budget, 900, false, 0);
    for (uint64_t now_s = 1; now_s < 1000; now_s++) {
        struct budget_reading reading = {MIB(900 - check_below(800)), MIB(900 + check_below(800))};
        assert_false(budget_record(&budget, reading, SECONDS(now_s)));
        assert_int_equal(budget.bytes, MIB(900));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(another_programs_memory_is_believed_at_the_third_scan),
        cmocka_unit_test(scans_in_quick_succession_or_during_an_exit_lower_nothing),
        SEEDED_TEST(a_range_that_has_the_truth_in_it_moves_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
