#include "policy/planner/backoff.h"

#include "check.h"

static uint64_t delay_after(struct backoff *backoff, enum backoff_loss loss, uint64_t now_ns)
{
    backoff_record(backoff, loss, now_ns);
    assert_true(backoff->not_before_ns >= now_ns);
    return backoff->not_before_ns - now_ns;
}

static void the_first_loss_is_free_and_then_the_delay_doubles_to_its_limit(void **state)
{
    static const uint64_t delays_ms[] = {0, 100, 200, 400, 800, 1600, 2000, 2000};
    struct backoff backoff = {0};

    (void)state;
    for (size_t i = 0; i < COUNT_OF(delays_ms); i++)
        assert_int_equal(delay_after(&backoff, BACKOFF_CRASHED, SECONDS(i)), MS(delays_ms[i]));
}

static void a_model_that_cannot_load_ends_up_tried_rarely(void **state)
{
    struct backoff backoff = {0};

    (void)state;
    for (int i = 0; i < 100; i++)
        backoff_record(&backoff, BACKOFF_FAILED_TO_START, backoff.not_before_ns);
    assert_int_equal(delay_after(&backoff, BACKOFF_FAILED_TO_START, 0), BACKOFF_START_MAX_NS);
}

static void each_loss_has_its_own_limit_whatever_came_before(void **state)
{
    static const uint64_t limits_ns[] = {[BACKOFF_FAILED_TO_START] = BACKOFF_START_MAX_NS,
                                         [BACKOFF_CRASHED] = BACKOFF_CRASH_MAX_NS,
                                         [BACKOFF_CRASHED_PROVEN] = 0};
    struct backoff backoff = {0};
    uint64_t last_ns = delay_after(&backoff, BACKOFF_CRASHED_PROVEN, 0);

    (void)state;
    for (int step = 0; step < 10000; step++) {
        enum backoff_loss loss = check_one_in(8) ? check_below(3) : BACKOFF_FAILED_TO_START;
        uint64_t delay_ns = delay_after(&backoff, loss, backoff.not_before_ns + check_below(MS(9)));
        uint64_t doubled_ns = last_ns ? 2 * last_ns : BACKOFF_FIRST_NS;
        assert_int_equal(delay_ns, units_min(doubled_ns, limits_ns[loss]));
        last_ns = delay_ns;
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_loss_is_free_and_then_the_delay_doubles_to_its_limit),
        cmocka_unit_test(a_model_that_cannot_load_ends_up_tried_rarely),
        SEEDED_TEST(each_loss_has_its_own_limit_whatever_came_before),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
