#include "policy/queue/notify.h"

#include "check.h"

static void a_sleeper_helps_only_in_a_lane_where_it_has_a_slot(void **state)
{
    struct sleeper sleeper = {.lanes = 1 << 1};

    (void)state;
    assert_false(notify_can_help(&sleeper, (struct notify_offers){.lanes = 1 << 0}));
    assert_true(notify_can_help(&sleeper, (struct notify_offers){.lanes = 1 << 0 | 1 << 1}));
}

static void only_an_idle_sleeper_helps_a_request_that_must_run_alone(void **state)
{
    struct sleeper idle = {.lanes = 3}, busy = {.lanes = 3, .running = 1};

    (void)state;
    assert_true(notify_can_help(&idle, (struct notify_offers){.lanes = 1, .alone = 1}));
    assert_false(notify_can_help(&busy, (struct notify_offers){.lanes = 1, .alone = 1}));
    assert_true(notify_can_help(&busy, (struct notify_offers){.lanes = 3, .alone = 1}));
}

static void the_best_is_the_least_busy_and_then_the_last_used(void **state)
{
    (void)state;
    for (int round = 0; round < 2000; round++) {
        struct sleeper all[6], *end = all + 6, *best = all;
        for (struct sleeper *each = all; each < end; each++) {
            *each = (struct sleeper){.running = check_below(3), .used_ns = check_below(4)};
            if (notify_prefers(each, best))
                best = each;
        }
        for (const struct sleeper *each = all; each < end; each++) {
            assert_true(best->running <= each->running);
            assert_true(best->running < each->running || best->used_ns >= each->used_ns);
            assert_false(notify_prefers(each, best));
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sleeper_helps_only_in_a_lane_where_it_has_a_slot),
        cmocka_unit_test(only_an_idle_sleeper_helps_a_request_that_must_run_alone),
        SEEDED_TEST(the_best_is_the_least_busy_and_then_the_last_used),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
