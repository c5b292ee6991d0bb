/* Updates: a canary beside the old version, and unloading the old version for an import. */
#include "planner_examples.h"

static struct sim_deployment *replace(struct sim_deployment *old, struct sim_model next)
{
    struct sim_deployment *new = deploy("new", next);

    plan_on_rollout(old->planned, ROLLOUT_OUTGOING);
    plan_begin_canary(new->planned, old->planned);
    return new;
}

static void a_canary_starts_with_as_many_replicas_as_the_old_version_has(void **state)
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

static void a_canary_takes_the_old_seat_and_not_an_idle_neighbours(void **state)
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
    assert_event("old holds its requests for its new version");
}

static void a_canary_takes_the_old_seat_however_long_the_queue_is(void **state)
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

    plan_on_rollout(caller->planned, ROLLOUT_SUSPEND);
    pass(1);
    assert_int_equal(count(old, PLAN_AWAKE), 0);
}

static void an_old_callee_stays_for_a_request_that_has_begun_two_calls_away(void **state)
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
    plan_on_rollout(front->planned, ROLLOUT_SUSPEND);
    replace(old, model(1, 1, 1));
    pass(1);
    assert_int_equal(count(old, PLAN_AWAKE), 1);

    plan_on_demand(front->planned, 0, 0, machine.sim.now_ns);
    pass(1);
    assert_int_equal(count(old, PLAN_AWAKE), 0);
}

static void a_waived_pin_gives_up_its_seat_and_stays_declared(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_model pinned = model(1, 1, 1);
    pinned.resources.is_pinned = true;
    struct sim_deployment *old = deploy("old", pinned);
    pass(10);

    struct sim_deployment *new = replace(old, pinned);
    pass(1);
    assert_true(plan_lacks_room(new->planned));

    assert_true(plan_on_rollout(old->planned, ROLLOUT_WAIVE_PIN));
    assert_false(plan_on_rollout(old->planned, ROLLOUT_WAIVE_PIN));
    pass(10);
    assert_int_equal(count(new, PLAN_AWAKE), 1);
    assert_true(old->planned->resources.is_pinned);
}

static void an_update_leaves_what_each_version_declared(void **state)
{
    (void)state;
    struct sim_deployment *old = deploy("old", model(0, 3, 3));
    pass(10);

    struct sim_deployment *new = replace(old, model(0, 0, 5));
    plan_on_stream_limit(old->planned, true);
    plan_on_rollout(old->planned, ROLLOUT_RETIRED);
    assert_int_equal(plan_minimum(new->planned), 3);
    assert_int_equal(plan_minimum(old->planned), 0);
    assert_int_equal(new->planned->resources.scaling.initial_replicas, 0);
    assert_int_equal(old->planned->resources.scaling.min_replicas, 3);
    assert_false(old->planned->resources.cuts_streams);
}

static void a_callee_listed_before_its_caller_unloads_although_neither_has_a_replica(void **state)
{
    (void)state;
    struct sim_deployment *callee = deploy("callee", model(0, 0, 1));
    struct sim_deployment *caller = deploy("caller", model(0, 0, 1));
    sim_add_call(caller, callee, true);
    pass(10);

    plan_on_rollout(caller->planned, ROLLOUT_UNLOAD);
    plan_on_rollout(callee->planned, ROLLOUT_UNLOAD);
    sim_replan(&machine.sim);
    pass(1);
    assert_true(caller->planned->is_suspended && callee->planned->is_suspended);
}

static void unloading_stops_callers_first_and_holds_requests_until_it_resumes(void **state)
{
    (void)state;
    struct sim_deployment *callee = deploy("callee", model(0, 1, 1));
    struct sim_deployment *caller = deploy("caller", model(0, 1, 1));
    sim_add_call(caller, callee, true);
    pass(10);

    send_requests(caller, 2, 2);
    plan_on_rollout(caller->planned, ROLLOUT_UNLOAD);
    plan_on_rollout(callee->planned, ROLLOUT_UNLOAD);
    sim_replan(&machine.sim);
    pass(3);
    assert_int_equal(count(caller, PLAN_STOPPING), 1);
    assert_int_equal(count(callee, PLAN_AWAKE), 1);
    pass(5);
    assert_true(list_empty(&caller->planned->replicas) && list_empty(&callee->planned->replicas));
    assert_int_equal(caller->waiting, 1);

    plan_on_rollout(caller->planned, ROLLOUT_RESUME);
    plan_on_rollout(callee->planned, ROLLOUT_RESUME);
    pass(10);
    assert_int_equal(ended(caller, SIM_ANSWERED), 2);
}

static void a_long_stream_puts_off_the_unloading_of_every_deployment(void **state)
{
    (void)state;
    struct sim_deployment *chat = deploy("chat", model(0, 1, 1));
    struct sim_deployment *other = deploy("other", model(0, 1, 1));
    pass(10);
    sim_submit(chat, SECONDS(30), true);
    pass(10);

    plan_on_rollout(chat->planned, ROLLOUT_UNLOAD);
    plan_on_rollout(other->planned, ROLLOUT_UNLOAD);
    sim_replan(&machine.sim);
    pass(10);
    assert_true(present(chat) && present(other));
    pass(12);
    assert_false(present(chat) || present(other));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        EXAMPLE(a_waived_pin_gives_up_its_seat_and_stays_declared),
        EXAMPLE(an_update_leaves_what_each_version_declared),
        EXAMPLE(a_callee_listed_before_its_caller_unloads_although_neither_has_a_replica),
        EXAMPLE(unloading_stops_callers_first_and_holds_requests_until_it_resumes),
        EXAMPLE(a_long_stream_puts_off_the_unloading_of_every_deployment),
        EXAMPLE(a_canary_starts_with_as_many_replicas_as_the_old_version_has),
        EXAMPLE(a_canary_takes_the_old_seat_and_not_an_idle_neighbours),
        EXAMPLE(a_canary_takes_the_old_seat_however_long_the_queue_is),
        EXAMPLE(an_old_callee_stays_until_its_caller_can_claim_no_more_requests),
        EXAMPLE(an_old_callee_stays_for_a_request_that_has_begun_two_calls_away),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
