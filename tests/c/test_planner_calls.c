/* Deployments that call each other. */
#include "planner_examples.h"

static void a_caller_starts_together_with_its_callee(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *caller = deploy("caller", model(0.5, 0, 1));
    sim_add_call(caller, deploy("callee", model(0.5, 0, 1)), true);

    assert_float_equal(call(caller), 3, 0);
    assert_event("callee starts a replica on GPU 0: caller calls it");
}

static void the_largest_of_them_is_seated_first(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *caller = deploy("caller", model(0.5, 0, 1));
    sim_add_call(caller, deploy("small", model(0.5, 0, 1)), true);
    sim_add_call(caller, deploy("large", model(1, 0, 1)), true);

    assert_float_equal(call(caller), 3, 0);
}

static void a_callee_is_not_started_for_a_caller_that_has_no_room(void **state)
{
    (void)state;
    add_gpus(1);
    deploy("holder", model(0.6, 1, 1));
    struct sim_deployment *caller = deploy("caller", model(0.5, 1, 1));
    struct sim_deployment *callee = deploy("callee", model(0.25, 0, 1));
    sim_add_call(caller, callee, true);

    pass(3600);
    assert_int_equal(times(callee, PLAN_START), 0);
}

static void a_pinned_callee_with_no_minimum_borrows_nothing_for_its_caller(void **state)
{
    (void)state;
    struct sim_model pinned = model(0.5, 0, 1);
    pinned.resources.is_pinned = true;
    add_gpus(1);
    struct sim_deployment *holder = deploy("holder", model(1, 1, 1));
    sim_add_call(deploy("caller", model(0, 1, 1)), deploy("callee", pinned), true);

    pass(3600);
    assert_int_equal(times(holder, PLAN_PARK) + times(holder, PLAN_STOP), 0);
}

static void a_caller_drains_before_its_callees_seat_is_lent(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *caller = deploy("caller", model(0.5, 0, 1));
    struct sim_deployment *other = deploy("other", model(2, 0, 1));
    sim_add_call(caller, deploy("callee", model(1, 0, 1)), true);

    keep_busy(caller, 2, 1);
    pass(30);
    assert_true(call(other) < 10 + 2 + 1 + 3.5);
    assert_event("caller parks a replica on GPU 1: other has waited too long");
    assert_int_equal(ended(caller, SIM_REFUSED), 0);
}

static void a_caller_that_holds_no_seat_stays_while_its_callee_takes_turns(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *ingress = deploy("ingress", model(0, 1, 1));
    struct sim_deployment *other = deploy("other", model(1, 0, 1));
    sim_add_call(ingress, deploy("callee", model(1, 0, 1)), true);

    keep_busy(ingress, 1, 1);
    pass(30);
    assert_float_equal(call(other), 10 + 0.5 + 3, 1.25);
    pass(30);
    assert_int_equal(times(ingress, PLAN_STOP), 0);
    assert_int_equal(ended(ingress, SIM_REFUSED), 0);
}

static void an_undeclared_call_gets_room_like_any_request(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *caller = deploy("caller", model(0.5, 0, 1));
    sim_add_call(caller, deploy("callee", model(0.5, 0, 1)), false);

    assert_float_equal(call(caller), 6, 0);
}

static void an_undeclared_call_that_causes_a_deadlock_fails_with_the_reason(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *caller = deploy("caller", model(1, 0, 1));
    sim_add_call(caller, deploy("callee", model(1, 0, 1)), false);

    send_requests(caller, 1, 1);
    pass(3);
    assert_int_equal(ended(caller, SIM_REFUSED), 1);
    assert_event("callee cannot get a replica: caller is waiting for it");
}

/* Both callers are running, and neither's callee has a replica. Returns how many are refused. */
static unsigned cross_calls(double first_callee_gpus, double second_callee_gpus)
{
    add_gpus(1);
    struct sim_deployment *a = deploy("a", model(0.25, 1, 1)), *b = deploy("b", model(0.25, 1, 1));
    sim_add_call(a, deploy("of a", model(first_callee_gpus, 0, 1)), false);
    sim_add_call(b, deploy("of b", model(second_callee_gpus, 0, 1)), false);

    send_requests(a, 1, 1);
    send_requests(b, 1, 1);
    pass(60);
    assert_int_equal(machine.sim.unfinished, 0);
    return ended(a, SIM_REFUSED) + ended(b, SIM_REFUSED);
}

static void a_callee_does_not_keep_room_from_the_one_that_would_free_its_seat(void **state)
{
    (void)state;
    assert_int_equal(cross_calls(0.6, 0.25), 0);
}

static void one_refusal_frees_callers_that_hold_the_room_of_each_others_callees(void **state)
{
    (void)state;
    assert_int_equal(cross_calls(0.6, 0.6), 1);
}

static void a_caller_that_turns_out_not_to_fit_beside_its_callee_is_refused(void **state)
{
    (void)state;
    struct sim_model heavy = model(0.5, 0, 1);
    heavy.gpu_bytes = GIB(14);
    add_gpus(1);
    struct sim_deployment *caller = deploy("caller", heavy);
    sim_add_call(caller, deploy("callee", model(0.25, 2, 2)), true);

    pass(10);
    send_requests(caller, 1, 1);
    pass(60);
    assert_int_equal(ended(caller, SIM_REFUSED), 1);
}

static void of_equal_shares_the_one_with_most_bytes_is_seated_first(void **state)
{
    static const char *const names[] = {"caller", "small", "large", "another"};
    struct sim_deployment *all[COUNT_OF(names)];

    (void)state;
    add_gpus(2);
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        struct sim_model sized = model(0.25, 0, 1);
        sized.gpu_bytes = sized.resources.gpu_bytes = i < 2 ? GIB(4) : GIB(12);
        all[i] = deploy(names[i], sized);
        if (i)
            sim_add_call(all[0], all[i], true);
    }
    assert_float_equal(call(all[0]), 3, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        EXAMPLE(a_caller_starts_together_with_its_callee),
        EXAMPLE(the_largest_of_them_is_seated_first),
        EXAMPLE(a_callee_is_not_started_for_a_caller_that_has_no_room),
        EXAMPLE(a_pinned_callee_with_no_minimum_borrows_nothing_for_its_caller),
        EXAMPLE(a_caller_drains_before_its_callees_seat_is_lent),
        EXAMPLE(a_caller_that_holds_no_seat_stays_while_its_callee_takes_turns),
        EXAMPLE(an_undeclared_call_gets_room_like_any_request),
        EXAMPLE(an_undeclared_call_that_causes_a_deadlock_fails_with_the_reason),
        EXAMPLE(a_callee_does_not_keep_room_from_the_one_that_would_free_its_seat),
        EXAMPLE(one_refusal_frees_callers_that_hold_the_room_of_each_others_callees),
        EXAMPLE(a_caller_that_turns_out_not_to_fit_beside_its_callee_is_refused),
        EXAMPLE(of_equal_shares_the_one_with_most_bytes_is_seated_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
