/* How many replicas a deployment has, on a machine with ample room. */
#include "planner_examples.h"

/* Returns a model that loads so slowly that only the delays, not a backlog, add a replica. */
static struct sim_model slow_model(uint32_t max_replicas)
{
    struct sim_model slow = model(0, 1, max_replicas);
    slow.load_ns = SECONDS(500);
    return slow;
}

static struct sim_deployment *launch(struct sim_model launched)
{
    struct sim_deployment *deployment = deploy("app", launched);
    pass(2 * units_seconds(launched.load_ns));
    return deployment;
}

/* ---- Demand ---- */

static void one_request_brings_a_replica_that_goes_after_the_delay(void **state)
{
    (void)state;
    struct sim_model timed = model(1, 0, 4);
    timed.resources.scaling.parked_ns =
        timed.resources.scaling.zero_delay_ns; /* As when a user sets it. */
    add_gpus(1);
    struct sim_deployment *app = launch(timed);

    assert_int_equal(times(app, PLAN_START), 0);
    assert_float_equal(call(app), 3, 0);
    pass(599);
    assert_int_equal(present(app), 1);
    pass(2);
    assert_int_equal(machine.sim.plan.replica_count, 0);
    assert_int_equal(machine.sim.seats[0], 0);
}

static void requests_at_zero_replicas_are_all_held_and_answered(void **state)
{
    (void)state;
    struct sim_deployment *app = launch(model(0, 0, 4));

    send_requests(app, 20, 0.1);
    pass(5.1);
    assert_int_equal(ended(app, SIM_ANSWERED), 20);
}

static void the_queue_alone_scales_it_up(void **state)
{
    (void)state;
    struct sim_deployment *app = launch(model(0, 1, 100));

    keep_busy(app, 8, 1);
    pass(15);
    assert_true(count(app, PLAN_AWAKE) >= 6);
    pass(60);
    assert_int_equal(count(app, PLAN_AWAKE), 8);
}

static void the_count_rises_holds_and_falls_with_no_reversal(void **state)
{
    (void)state;
    struct sim_model eager = model(0, 1, 10);
    eager.resources.scaling.up_delay_ns = eager.resources.scaling.down_delay_ns = SECONDS(2);
    eager.resources.scaling.look_back_ns = SECONDS(60);
    struct sim_deployment *app = launch(eager);

    keep_busy(app, 6, 0.5);
    pass(120);
    assert_int_equal(times(app, PLAN_STOP), 0);
    keep_busy(app, 0, 0);
    pass(120);
    assert_int_equal(present(app), 1);
    assert_int_equal(times(app, PLAN_START), 6);
}

static void a_short_request_runs_on_a_new_replica_and_not_behind_a_long_one(void **state)
{
    (void)state;
    struct sim_deployment *app = launch(model(0, 1, 2));

    send_requests(app, 1, 60);
    assert_true(call(app) < 10);
    assert_int_equal(app->running, 1);
}

/* ---- A replica must save more waiting than its start costs ---- */

static void a_backlog_that_will_clear_sooner_than_a_start_gets_none(void **state)
{
    (void)state;
    struct sim_deployment *app = launch(model(0, 1, 4));

    send_requests(app, 10, 0.05);
    pass(60);
    assert_int_equal(times(app, PLAN_START), 1);
    assert_event("another would take 3.0 s to start, more than the waiting it would save");
}

static void a_backlog_that_pays_does_not_wait_for_the_upscale_delay(void **state)
{
    (void)state;
    struct sim_deployment *app = launch(model(0, 1, 4));

    send_requests(app, 1, 1);
    pass(2);
    send_requests(app, 10, 1);
    pass(0.25);
    assert_int_equal(present(app), 2);
}

static void replicas_that_add_no_throughput_are_the_last(void **state)
{
    (void)state;
    struct sim_deployment *app = launch(model(0, 1, 100));

    /* As on one device, each replica slows the others. */
    for (int tick = 0; tick < 5000; tick++) {
        keep_busy(app, 32, 0.05 * count(app, PLAN_AWAKE));
        LIST_EACH (request, &app->queue, struct sim_request, link)
            request->run_ns = MS(50) * count(app, PLAN_AWAKE);
        pass(0.01);
    }
    assert_int_equal(present(app), 4);
    assert_event("requests a second, where");
}

static void a_deployment_that_was_never_measured_starts_one_replica_first(void **state)
{
    (void)state;
    struct sim_deployment *app = deploy("app", model(0, 3, 8));

    send_requests(app, 20, 1);
    pass(2.9);
    assert_int_equal(present(app), 1);
    assert_event("app waits to measure its first replica");
    assert_false(promises_have_event(&machine, "would take 0.0 s"));
    pass(0.2);
    assert_true(present(app) >= 3);
}

static void cores_cap_growth_but_never_a_minimum_or_a_first_replica(void **state)
{
    (void)state;
    struct sim_model hungry = model(0, 1, 8), fixed = model(0, 3, 3), rare = model(0, 0, 1);
    hungry.resources.cpus = fixed.resources.cpus = rare.resources.cpus = 1;
    machine.sim.plan.cores = 2;
    struct sim_deployment *a = deploy("a", hungry), *b = deploy("b", fixed), *c = deploy("c", rare);

    keep_busy(a, 8, 1);
    pass(60);
    assert_int_equal(present(a), 2);
    assert_int_equal(present(b), 3);
    assert_float_equal(call(c), 3, 0);
}

static void a_request_that_waits_for_a_minimum_to_load_has_a_reason(void **state)
{
    (void)state;
    struct sim_deployment *app = deploy("app", model(0, 1, 1));

    pass(1);
    send_requests(app, 1, 1);
    assert_int_equal(app->planned->wait.why, WHY_LOADING);
}

/* ---- The keys of `autoscaling_config` ---- */

static void min_and_max_replicas_bound_the_count(void **state)
{
    (void)state;
    struct sim_deployment *app = launch(model(0, 2, 3));

    keep_busy(app, 20, 1);
    pass(100);
    assert_int_equal(present(app), 3);
    assert_event("that is the most it may have");
    keep_busy(app, 0, 0);
    pass(3600);
    assert_int_equal(present(app), 2);
}

static void initial_replicas_last_until_the_downscale_delay(void **state)
{
    (void)state;
    struct sim_model warm = model(0, 1, 8);
    warm.resources.scaling.initial_replicas = 3;
    struct sim_deployment *app = launch(warm);

    pass(590);
    assert_int_equal(present(app), 3);
    pass(20);
    assert_int_equal(present(app), 1);
}

static void the_target_is_requests_for_each_replica(void **state)
{
    (void)state;
    struct sim_model roomy = model(0, 1, 100);
    roomy.slots = 100;
    roomy.resources.scaling.target = 2.5;
    struct sim_deployment *app = launch(roomy);

    keep_busy(app, 10, 1);
    pass(100);
    assert_int_equal(present(app), 4);
}

static void the_upscale_delay_is_the_longest_that_demand_waits(void **state)
{
    (void)state;
    struct sim_model slow = slow_model(4);
    slow.resources.scaling.up_delay_ns = SECONDS(12);
    struct sim_deployment *app = launch(slow);

    send_requests(app, 3, 20);
    pass(11.9);
    assert_int_equal(present(app), 1);
    pass(0.4);
    assert_int_equal(present(app), 3);
}

static void the_last_replica_has_a_downscale_delay_of_its_own(void **state)
{
    (void)state;
    struct sim_model lingering = model(0, 0, 2);
    lingering.resources.scaling.down_delay_ns = SECONDS(10);
    lingering.resources.scaling.zero_delay_ns = SECONDS(100);
    struct sim_deployment *app = launch(lingering);

    send_requests(app, 2, 30);
    pass(40);
    assert_int_equal(present(app), 2);
    pass(5);
    assert_int_equal(present(app), 1);
    pass(90);
    assert_int_equal(present(app), 1);
    pass(30);
    assert_int_equal(present(app), 0);
}

static void the_upscaling_factor_is_how_much_of_the_gap_a_step_closes(void **state)
{
    (void)state;
    struct sim_model slow = slow_model(100);
    slow.resources.scaling.up_delay_ns = 0;
    slow.resources.scaling.up_factor = 0.5;
    struct sim_deployment *app = launch(slow);

    send_requests(app, 9, 2000);
    pass(10);
    assert_int_equal(present(app), 5);
    pass(500);
    assert_int_equal(present(app), 7);
}

static struct sim_deployment *launch_nine_to_shrink(uint64_t delay_ns)
{
    struct sim_model gradual = model(0, 1, 9);
    gradual.resources.scaling.initial_replicas = 9;
    gradual.resources.scaling.down_delay_ns = delay_ns;
    gradual.resources.scaling.down_factor = 0.5;
    return launch(gradual);
}

static void the_downscaling_factor_is_how_much_of_the_surplus_goes_after_each_delay(void **state)
{
    (void)state;
    struct sim_deployment *app = launch_nine_to_shrink(SECONDS(10));
    const uint32_t counts[] = {9, 5, 3, 2, 1};

    pass(1);
    for (size_t i = 0; i < COUNT_OF(counts); i++, pass(10))
        assert_int_equal(present(app), counts[i]);
}

static void a_downscale_delay_of_zero_still_lets_time_pass_between_steps(void **state)
{
    (void)state;
    struct sim_deployment *app = launch_nine_to_shrink(0);

    pass(1);
    assert_int_equal(present(app), 1);
}

/* Demand is above the target for `high_s` of every 5 s, and otherwise nothing. */
static bool grows_on_bursts(enum scaling_aggregation aggregation, double high_s, double look_back_s)
{
    struct sim_model slow = slow_model(2);
    slow.slots = 2;
    slow.resources.scaling.aggregation = aggregation;
    slow.resources.scaling.look_back_ns = units_ns(look_back_s);
    struct sim_deployment *app = launch(slow);

    for (int burst = 0; burst < 20; burst++, pass(5))
        send_requests(app, 2, high_s);
    return present(app) == 2;
}

static void the_aggregation_function_says_which_dips_restart_the_upscale_delay(void **state)
{
    (void)state;
    assert_true(grows_on_bursts(SCALING_MEAN, 4, 30));
    assert_false(grows_on_bursts(SCALING_MEAN, 1, 30));
    assert_true(grows_on_bursts(SCALING_MAX, 1, 30));
    assert_false(grows_on_bursts(SCALING_MIN, 4, 30));
}

static void the_look_back_period_is_how_long_a_burst_is_remembered(void **state)
{
    (void)state;
    assert_true(grows_on_bursts(SCALING_MAX, 1, 6));
    assert_false(grows_on_bursts(SCALING_MAX, 1, 2));
}

static void a_loaded_replica_is_not_stopped_for_one_that_is_still_loading(void **state)
{
    struct sim_model slow = model(0, 1, 2);

    (void)state;
    slow.load_ns = SECONDS(60);
    slow.resources.scaling.up_delay_ns = SECONDS(1);
    slow.resources.scaling.down_delay_ns = SECONDS(10);
    struct sim_deployment *app = deploy("app", slow);
    pass(70);
    send_requests(app, 5, 1);
    pass(40);
    assert_int_equal(count(app, PLAN_STARTING), 1);
    assert_float_equal(call(app), 0, 0);
    pass(60);
    assert_int_equal(present(app), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        EXAMPLE(one_request_brings_a_replica_that_goes_after_the_delay),
        EXAMPLE(requests_at_zero_replicas_are_all_held_and_answered),
        EXAMPLE(the_queue_alone_scales_it_up),
        EXAMPLE(the_count_rises_holds_and_falls_with_no_reversal),
        EXAMPLE(a_short_request_runs_on_a_new_replica_and_not_behind_a_long_one),
        EXAMPLE(a_backlog_that_will_clear_sooner_than_a_start_gets_none),
        EXAMPLE(a_backlog_that_pays_does_not_wait_for_the_upscale_delay),
        EXAMPLE(replicas_that_add_no_throughput_are_the_last),
        EXAMPLE(a_deployment_that_was_never_measured_starts_one_replica_first),
        EXAMPLE(cores_cap_growth_but_never_a_minimum_or_a_first_replica),
        EXAMPLE(a_request_that_waits_for_a_minimum_to_load_has_a_reason),
        EXAMPLE(min_and_max_replicas_bound_the_count),
        EXAMPLE(initial_replicas_last_until_the_downscale_delay),
        EXAMPLE(the_target_is_requests_for_each_replica),
        EXAMPLE(the_upscale_delay_is_the_longest_that_demand_waits),
        EXAMPLE(the_last_replica_has_a_downscale_delay_of_its_own),
        EXAMPLE(the_upscaling_factor_is_how_much_of_the_gap_a_step_closes),
        EXAMPLE(the_downscaling_factor_is_how_much_of_the_surplus_goes_after_each_delay),
        EXAMPLE(a_downscale_delay_of_zero_still_lets_time_pass_between_steps),
        EXAMPLE(the_aggregation_function_says_which_dips_restart_the_upscale_delay),
        EXAMPLE(the_look_back_period_is_how_long_a_burst_is_remembered),
        EXAMPLE(a_loaded_replica_is_not_stopped_for_one_that_is_still_loading),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
