#include "base/units.h"
#include "check.h"
#include "cli/bench/load_generator.h"
#include "cli/bench/tuning.h"

#include <math.h>

static const struct tuning_trial *tune(struct tuning *tuning,
                                       double (*rate_of)(const struct tuning_trial *))
{
    for (struct tuning_trial next; tuning_next(tuning, &next);) {
        next.rate = rate_of(&next);
        tuning->trials[tuning->count++] = next;
    }
    return tuning_best(tuning);
}

static double scales_to_four(const struct tuning_trial *trial)
{
    return 10 * fmin(trial->replicas, 4) + 0.1 * trial->replicas;
}

static void replicas_double_until_they_gain_only_noise(void **state)
{
    struct tuning tuning = {.cores = 8};
    const struct tuning_trial *best = tune(&tuning, scales_to_four);

    (void)state;
    assert_int_equal(best->replicas, 4);
    assert_int_equal(best->threads, 2);
    assert_false(best->batches);
    assert_int_equal(tuning.count, 6);
}

static double needs_batches_on_a_gpu(const struct tuning_trial *trial)
{
    return trial->on_gpu && trial->batches ? 100 : 10;
}

static double gains_little_on_a_gpu(const struct tuning_trial *trial)
{
    return trial->on_gpu ? 13 : 10;
}

static double fails_on_the_cpu(const struct tuning_trial *trial)
{
    return trial->on_gpu;
}

static void the_gpu_is_chosen_only_if_it_pays_or_is_needed(void **state)
{
    const struct tuning start = {.cores = 2, .has_gpu = true};
    struct tuning first = start, second = start, third = start;
    const struct tuning_trial *best = tune(&first, needs_batches_on_a_gpu);

    (void)state;
    assert_true(best->on_gpu && best->batches);
    assert_false(first.trials[1].on_gpu); /* So a short budget still compares both devices. */
    assert_false(tune(&second, gains_little_on_a_gpu)->on_gpu);
    assert_true(tune(&third, fails_on_the_cpu)->on_gpu);
}

static double always_gains(const struct tuning_trial *trial)
{
    return trial->replicas;
}

static void an_endless_gain_ends_at_the_limit(void **state)
{
    struct tuning tuning = {.cores = 64, .has_gpu = true};

    (void)state;
    assert_int_equal(tune(&tuning, always_gains)->replicas, TUNING_REPLICAS_MAX);
}

static void saturation_is_where_more_clients_stop_paying(void **state)
{
    const double rates[] = {10, 20, 38, 40, 41, 39};

    (void)state;
    assert_int_equal(saturation_find(rates, COUNT_OF(rates)), 2);
    assert_int_equal(saturation_find(rates, 2), 1);
    assert_false(saturation_is_passed(rates, 4));
    assert_true(saturation_is_passed(rates, 6));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(replicas_double_until_they_gain_only_noise),
        cmocka_unit_test(the_gpu_is_chosen_only_if_it_pays_or_is_needed),
        cmocka_unit_test(an_endless_gain_ends_at_the_limit),
        cmocka_unit_test(saturation_is_where_more_clients_stop_paying),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
