#include "policy/queue/deadlock.h"

#include "base/units.h"
#include "check.h"

#define RUNS(pool, parent) {(pool), (parent), true}
#define WAITS(pool, parent) {(pool), (parent), false}
#define MARKED(jobs, pools) marked(jobs, COUNT_OF(jobs), pools, COUNT_OF(pools))

/* A bit for each job that is deadlocked. */
static unsigned marked(struct deadlock_job *jobs, size_t job_count, struct deadlock_pool *pools,
                       size_t pool_count)
{
    unsigned bits = 0;

    deadlock_mark(jobs, job_count, pools, pool_count);
    for (size_t i = 0; i < job_count; i++)
        bits |= (unsigned)jobs[i].is_deadlocked << i;
    return bits;
}

static void a_call_to_oneself_is_stuck_only_if_every_slot_is(void **state)
{
    (void)state;
    struct deadlock_pool pools[] = {{.slots = 2}};
    struct deadlock_job jobs[] = {RUNS(0, DEADLOCK_NONE), RUNS(0, DEADLOCK_NONE), WAITS(0, 0),
                                  WAITS(0, 1)};

    assert_int_equal(MARKED(jobs, pools), 0xf);
    jobs[3].parent = 0; /* The second will end by itself. */
    assert_int_equal(MARKED(jobs, pools), 0);
    jobs[3].parent = 1;
    jobs[1].pool = DEADLOCK_NONE;
    assert_int_equal(MARKED(jobs, pools), 0);
}

static void a_deadlock_may_pass_through_a_pool_that_has_room(void **state)
{
    (void)state;
    struct deadlock_pool pools[] = {{.slots = 1}, {.slots = UINT64_MAX}};
    struct deadlock_job jobs[] = {RUNS(0, DEADLOCK_NONE), RUNS(1, 0), WAITS(0, 1)};

    assert_int_equal(MARKED(jobs, pools), 0x7);
    pools[0].slots = UINT64_MAX;
    assert_int_equal(MARKED(jobs, pools), 0);
}

static void jobs_that_only_wait_behind_a_deadlock_are_not_in_it(void **state)
{
    (void)state;
    struct deadlock_pool pools[] = {{.slots = 1}, {.slots = 1}, {.slots = 1}};
    struct deadlock_job jobs[] = {
        RUNS(0, DEADLOCK_NONE),
        RUNS(1, DEADLOCK_NONE),
        WAITS(1, 0),
        WAITS(0, 1),
        RUNS(2, DEADLOCK_NONE),
        WAITS(0, 4),
        WAITS(2, DEADLOCK_NONE),
        WAITS(0, DEADLOCK_NONE),
    };

    assert_int_equal(MARKED(jobs, pools), 0xf);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_call_to_oneself_is_stuck_only_if_every_slot_is),
        cmocka_unit_test(a_deadlock_may_pass_through_a_pool_that_has_room),
        cmocka_unit_test(jobs_that_only_wait_behind_a_deadlock_are_not_in_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
