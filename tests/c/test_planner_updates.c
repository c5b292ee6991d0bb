/* A new version of a deployment, on trial beside the old. */
#include "planner_examples.h"

static struct sim_deployment *replace(struct sim_deployment *old, struct sim_model next)
{
    struct sim_deployment *new = deploy("new", next);

    old->planned->is_outgoing = true;
    plan_begin_canary(new->planned, old->planned);
    return new;
}

static void it_starts_with_as_many_replicas_as_the_old_one_has(void **state)
{
    (void)state;
    struct sim_deployment *old = deploy("old", model(0, 3, 3));
    pass(10);

    struct sim_deployment *new = replace(old, model(0, 0, 5));
    pass(10);
    assert_int_equal(count(new, PLAN_AWAKE), 3);
    assert_int_equal(count(old, PLAN_AWAKE), 3);
    assert_false(new->planned->is_canary);
}

static void its_seat_comes_from_the_old_one_and_not_from_an_idle_neighbour(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *neighbour = deploy("neighbour", model(0.5, 1, 1));
    struct sim_deployment *old = deploy("old", model(0.5, 1, 1));
    pass(10);
    keep_busy(old, 2, 0.1);
    pass(10);

    struct sim_deployment *new = replace(old, model(0.5, 1, 1));
    pass(5);
    assert_int_equal(count(new, PLAN_AWAKE), 1);
    assert_int_equal(present(old), 0);
    assert_int_equal(times(neighbour, PLAN_PARK) + times(neighbour, PLAN_STOP), 0);
    assert_told("old holds its requests for its new version");
}

static void that_holds_however_long_the_old_ones_queue_is(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *neighbour = deploy("neighbour", model(0.5, 1, 1));
    struct sim_deployment *old = deploy("old", model(0.5, 1, 1));
    keep_busy(old, 2000, 1);
    pass(20);

    replace(old, model(0.5, 1, 1));
    pass(5);
    assert_true(present(neighbour) && !present(old));
}

static void an_old_callee_stays_until_its_caller_can_claim_no_more_requests(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *caller = deploy("caller", model(0, 1, 1));
    struct sim_deployment *old = deploy("old", model(1, 1, 1));
    sim_add_call(caller, old, true);
    pass(10);

    plan_on_demand(caller->planned, 1, 0, machine.sim.now_ns); /* Offered, and not yet claimed. */
    replace(old, model(1, 1, 1));
    pass(1);
    assert_int_equal(count(old, PLAN_AWAKE), 1);

    caller->planned->is_suspended = true;
    pass(1);
    assert_int_equal(count(old, PLAN_AWAKE), 0);
}

static void it_stays_for_a_request_that_has_begun_two_calls_away(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *front = deploy("front", model(0, 1, 1));
    struct sim_deployment *middle = deploy("middle", model(0, 1, 1));
    struct sim_deployment *old = deploy("old", model(1, 1, 1));
    sim_add_call(front, middle, true);
    sim_add_call(middle, old, true);
    pass(10);

    plan_on_demand(front->planned, 0, 1, machine.sim.now_ns); /* It has yet to make its call. */
    front->planned->is_suspended = true;
    replace(old, model(1, 1, 1));
    pass(1);
    assert_int_equal(count(old, PLAN_AWAKE), 1);

    plan_on_demand(front->planned, 0, 0, machine.sim.now_ns);
    pass(1);
    assert_int_equal(count(old, PLAN_AWAKE), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        EXAMPLE(it_starts_with_as_many_replicas_as_the_old_one_has),
        EXAMPLE(its_seat_comes_from_the_old_one_and_not_from_an_idle_neighbour),
        EXAMPLE(that_holds_however_long_the_old_ones_queue_is),
        EXAMPLE(an_old_callee_stays_until_its_caller_can_claim_no_more_requests),
        EXAMPLE(it_stays_for_a_request_that_has_begun_two_calls_away),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
