#include "base/units.h"
#include "check.h"
#include "policy/planner/scaling_efficiency.h"

struct saturated {
    struct scaling_efficiency gain;
    uint64_t now_ns;
};

static void run(struct saturated *it, uint32_t replicas, uint64_t per_second, uint64_t seconds)
{
    for (uint64_t i = 0; i < per_second * seconds; i++) {
        efficiency_observe(&it->gain, replicas, true, it->now_ns);
        efficiency_on_finished(&it->gain);
        it->now_ns += SECONDS(1) / per_second;
    }
}

static void a_flat_result_is_measured_again_and_then_stands_until_the_work_changes(void **state)
{
    struct saturated it = {0};

    (void)state;
    run(&it, 1, 50, 1);
    run(&it, 2, 50, 5);
    assert_true(efficiency_is_flat(&it.gain));
    run(&it, 2, 50, 60);
    assert_false(efficiency_is_flat(&it.gain));

    run(&it, 4, 50, 3600);
    assert_true(efficiency_is_flat(&it.gain));
    run(&it, 4, 20, 120);
    assert_false(efficiency_is_flat(&it.gain));
}

static void work_that_grew_heavier_as_the_count_rose_does_not_stop_growth(void **state)
{
    struct saturated it = {0};

    (void)state;
    run(&it, 1, 100, 45);
    run(&it, 2, 2, 70);
    assert_false(efficiency_is_flat(&it.gain));
    run(&it, 4, 4, 600);
    assert_false(efficiency_is_flat(&it.gain));
}

static void a_second_measurement_stands_however_slowly_the_count_rose(void **state)
{
    struct saturated it = {0};

    (void)state;
    run(&it, 2, 50, 45);
    for (uint32_t replicas = 4; replicas <= 5; replicas++)
        run(&it, replicas, 50, 100);
    run(&it, 6, 50, 600);
    assert_true(efficiency_is_flat(&it.gain));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_flat_result_is_measured_again_and_then_stands_until_the_work_changes),
        cmocka_unit_test(work_that_grew_heavier_as_the_count_rose_does_not_stop_growth),
        cmocka_unit_test(a_second_measurement_stands_however_slowly_the_count_rose),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
