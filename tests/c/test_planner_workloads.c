/* The planner beside two plain schedulers, on the same requests.
 *
 * `test_planner_workloads FIRST COUNT` runs other seeds than the usual ones, and prints each. */
#include "check.h"
#include "plain_schedulers.h"
#include "workload.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define WORSE_MAX 1.5 /* A multiple of the better simple scheduler's p90. */

static uint64_t first_seed = 1, seed_count = 24;
static bool is_verbose;

static void waits_are_never_much_longer_than_a_plain_schedulers_and_mostly_shorter(void **state)
{
    uint64_t lower = 0, equal = 0, too_long = 0;

    (void)state;
    for (uint64_t seed = first_seed; seed < first_seed + seed_count; seed++) {
        struct workload workload = workload_from_seed(seed);
        double round_robin_s = workload_p90_s(&workload, plain_round_robin);
        double first_come_s = workload_p90_s(&workload, plain_first_come);
        double ours_s = workload_p90_s(&workload, NULL), best_s = fmin(round_robin_s, first_come_s);
        char *words = workload_describe(&workload);

        lower += ours_s < best_s;
        equal += ours_s == best_s;
        too_long += ours_s > WORSE_MAX * best_s;
        if (is_verbose || ours_s > WORSE_MAX * best_s)
            printf("Seed %" PRIu64 ": p90 %.3f s; round robin %.3f, first come %.3f. %s\n", seed,
                   ours_s, round_robin_s, first_come_s, words);
        free(words);
    }
    printf("Of %" PRIu64 " seeds, %" PRIu64 " are lower, %" PRIu64 " equal and %" PRIu64
           " too long\n",
           seed_count, lower, equal, too_long);
    assert_int_equal(too_long, 0);
    assert_true(seed_count == 1 || lower > seed_count / 2);
}

/* Round robin's round is ten turns of a park, a wake and a request. */
static void twenty_loaded_apps_on_two_gpus_wait_no_longer_than_a_round(void **state)
{
    struct workload workload = {.apps = 20,
                                .gpus = 2,
                                .seats_each = 1,
                                .parked_max = 20,
                                .load_s = 20,
                                .park_s = 0.1,
                                .traffic = TRAFFIC_CLIENTS,
                                .warm_up_s = 300,
                                .duration_s = 600};

    (void)state;
    for (unsigned i = 0; i < workload.apps; i++)
        workload.each[i] = (struct workload_app){.run_s = 0.05, .pause_s = 0.5};
    assert_in_range(llround(1000 * workload_p90_s(&workload, plain_round_robin)), 2000, 2500);
    assert_in_range(llround(1000 * workload_p90_s(&workload, NULL)), 1, 2500);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(waits_are_never_much_longer_than_a_plain_schedulers_and_mostly_shorter),
        cmocka_unit_test(twenty_loaded_apps_on_two_gpus_wait_no_longer_than_a_round),
    };

    if (argc == 3) {
        first_seed = strtoull(argv[1], NULL, 10);
        seed_count = strtoull(argv[2], NULL, 10);
        is_verbose = true;
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
