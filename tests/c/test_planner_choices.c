/* Whether a deployment wakes, starts or waits, on which GPU, and what stays parked. */
#include "planner_examples.h"

#include <math.h>

static struct sim_deployment *deploy_quick(const char *name, double gpus, double load_s)
{
    struct sim_model quick = model(gpus, 0, 1);

    quick.load_ns = units_ns(load_s);
    quick.park_ns = quick.wake_ns = quick.stop_ns = MS(100);
    return deploy(name, quick);
}

static unsigned gpu_of(const struct sim_deployment *deployment)
{
    return (unsigned)__builtin_ctzll(first_replica(deployment)->gpu_mask);
}

/* Loads every deployment on GPU 0, by making the other GPUs unresponsive meanwhile. */
static void load_on_first_gpu(struct sim_deployment **apps, size_t count)
{
    struct plan *plan = &machine.sim.plan;

    for (unsigned i = 1; i < plan->gpu_count; i++)
        plan->gpus[i].is_unresponsive = true;
    for (size_t i = 0; i < count; i++)
        call(apps[i]);
    for (unsigned i = 1; i < plan->gpu_count; i++)
        plan->gpus[i].is_unresponsive = false;
}

/* ---- Waking or loading ---- */

static void a_parked_app_waits_in_line_for_its_gpu_and_does_not_load_on_an_empty_one(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *apps[] = {deploy_quick("a", 1, 15), deploy_quick("b", 1, 15),
                                     deploy_quick("c", 1, 15), deploy_quick("d", 1, 15)};

    load_on_first_gpu(apps, COUNT_OF(apps));
    pass(5);
    for (size_t i = 0; i < 2; i++)
        send_requests(apps[i], 1, 0.05);
    assert_true(call(apps[2]) < 1);
    assert_int_equal(machine.sim.seats[1], 0);
    assert_event("c waits in line for GPU 0, where it is parked");
}

/* Returns how long a short request waits, when its own GPU has just begun a long one. */
static double wait_behind(double long_s, double load_s, unsigned idle_calls)
{
    add_gpus(2);
    struct sim_deployment *apps[] = {deploy_quick("small", 1, load_s),
                                     deploy_quick("video", 1, load_s)};

    load_on_first_gpu(apps, COUNT_OF(apps));
    struct sim_deployment *idle = deploy_quick("idle", 1, load_s);
    for (unsigned i = 0; i < idle_calls; i++)
        call(idle);
    send_requests(apps[1], 1, long_s);
    pass(2);
    return call(apps[0]);
}

static void an_idle_apps_gpu_is_taken_once_a_request_proves_long(void **state)
{
    (void)state;
    assert_true(wait_behind(50, 3, 1) < 3 * 3);
}

static void an_app_that_was_very_busy_keeps_its_gpu_for_no_more_than_max_wait(void **state)
{
    (void)state;
    assert_true(wait_behind(500, 3, 1000) < 10 + 3 + 0.5);
}

static void a_slow_load_is_put_off_for_longer(void **state)
{
    (void)state;
    assert_in_range(llround(wait_behind(500, 20, 1)), 20 + 10, 3 * 20);
}

static void a_request_that_ends_sooner_than_a_load_is_waited_for(void **state)
{
    (void)state;
    assert_true(wait_behind(10, 20, 1) < 8.5);
}

static void
a_gpu_in_light_use_is_taken_after_max_wait_rather_than_wait_for_a_long_request(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *apps[] = {deploy_quick("small", 1, 3), deploy_quick("video", 1, 3)};
    struct sim_deployment *light = deploy_quick("light", 1, 3);

    load_on_first_gpu(apps, COUNT_OF(apps));
    for (int i = 0; i < 3000; i++, pass(0.2)) {
        send_requests(light, 1, 0.01);
        if (i == 2500) {
            send_requests(apps[1], 1, 2000);
            send_requests(apps[0], 1, 0);
        }
    }
    assert_int_equal(ended(apps[0], SIM_ANSWERED), 2);
    assert_true(longest_wait_s(apps[0]) < 10 + 3 + 1);
}

static void the_other_gpu_of_a_wide_replica_that_drains_does_not_pass_for_free(void **state)
{
    (void)state;
    add_gpus(3);
    struct sim_deployment *slow = deploy_quick("slow", 1, 300), *b = deploy_quick("b", 1, 3);
    struct sim_deployment *wide = deploy_quick("wide", 2, 3);

    machine.sim.plan.gpus[2].is_unresponsive = true;
    call(slow);
    call(b);
    call(wide);
    pass(20);
    send_requests(wide, 1, 500);
    pass(20);
    machine.sim.plan.gpus[2].is_unresponsive = false;
    send_requests(slow, 1, 0);
    assert_true(call(b) < 4);
}

static void rare_apps_stop_swapping_beside_an_empty_gpu(void **state)
{
    (void)state;
    struct sim_model slow = model(1, 0, 1);
    slow.load_ns = SECONDS(30);
    slow.park_ns = slow.wake_ns = SECONDS(2);
    add_gpus(2);
    struct sim_deployment *apps[] = {deploy("a", slow), deploy("b", slow)};

    load_on_first_gpu(apps, COUNT_OF(apps));
    for (size_t i = 0; i < 60; i++, pass(30))
        call(apps[i % 2]);
    assert_int_not_equal(gpu_of(apps[0]), gpu_of(apps[1]));
    assert_int_equal(times(apps[0], PLAN_START) + times(apps[1], PLAN_START), 3);
}

static void a_replica_that_is_replaced_as_it_drains_is_not_parked(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *apps[] = {deploy_quick("a", 1, 3), deploy_quick("b", 1, 3)};

    load_on_first_gpu(apps, COUNT_OF(apps));
    machine.sim.plan.gpus[1].is_unresponsive = true;
    send_requests(apps[1], 1, 100);
    send_requests(apps[0], 1, 0);
    pass(20);
    assert_int_equal(count(apps[1], PLAN_PARKING), 1);
    machine.sim.plan.gpus[1].is_unresponsive = false;
    assert_true(call(apps[1]) < 20);
    assert_int_equal(count(apps[1], PLAN_STOPPING), 1);
}

/* ---- Empty GPUs ---- */

static void a_gpu_that_is_kept_for_a_wide_app_is_used_until_the_other_is_free(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *video = deploy_quick("video", 1, 3), *wide = deploy_quick("wide", 2, 3);
    struct sim_deployment *small = deploy_quick("small", 1, 3);

    send_requests(video, 1, 60);
    pass(70);
    call(small);
    send_requests(video, 1, 60);
    send_requests(wide, 1, 1);
    for (int i = 0; i < 5; i++, pass(10))
        assert_true(call(small) < 1);
    keep_busy(small, 2, 0.1);
    pass(30);
    assert_int_equal(ended(wide, SIM_ANSWERED), 1);
    assert_true(longest_wait_s(wide) < 60 + 3 + 2);
}

static void an_app_whose_load_time_is_not_known_does_not_use_it(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *video = deploy_quick("video", 1, 3), *wide = deploy_quick("wide", 2, 3);

    send_requests(video, 1, 60);
    pass(70);
    send_requests(video, 1, 60);
    send_requests(wide, 1, 1);
    call(deploy_quick("slow", 1, 300));
    assert_true(longest_wait_s(wide) < 60 + 3 + 2);
}

static void backfills_never_overlap_for_ever(void **state)
{
    (void)state;
    add_gpus(3);
    struct sim_deployment *wide = deploy_quick("wide", 3, 3);
    struct sim_deployment *apps[] = {deploy_quick("a", 1, 3), deploy_quick("b", 1, 3),
                                     deploy_quick("c", 1, 3)};

    for (size_t i = 0; i < COUNT_OF(apps); i++)
        send_requests(apps[i], 200, 0.01);
    pass(60);
    machine.healthy_since_ns = NEVER;
    /* Each request runs far longer than its deployment's last ones. */
    for (size_t i = 0; i < 30; i++, pass(20)) {
        send_requests(apps[i % COUNT_OF(apps)], 1, 45);
        send_requests(wide, i == 1, 1);
        pass(0.01);
        send_requests(apps[i % COUNT_OF(apps)], 50, 0.001);
    }
    assert_int_equal(ended(wide, SIM_ANSWERED), 1);
    assert_true(longest_wait_s(wide) < 3 * 45);
}

/* ---- Growth ---- */

static void a_load_that_has_just_begun_gives_way_to_a_fair_share(void **state)
{
    (void)state;
    struct sim_model slow = model(1, 0, 6);
    slow.load_ns = SECONDS(30);
    add_gpus(6);
    struct sim_deployment *a = deploy("a", slow), *b = deploy("b", slow);

    keep_busy(a, 50, 1);
    pass(3);
    keep_busy(b, 50, 1);
    pass(29);
    assert_int_equal(present(a), 5);
    pass(10);
    assert_true(present(a) == 3 && present(b) == 3);
}

static void a_free_seat_goes_to_one_that_can_wake_there_before_one_that_must_load(void **state)
{
    (void)state;
    add_gpus(4);
    struct sim_deployment *loader = deploy("loader", model(1, 0, 2)),
                          *waker = deploy("waker", model(1, 0, 2));

    send_requests(loader, 30, 1);
    send_requests(waker, 30, 1);
    pass(60);
    call(deploy("wide", model(4, 0, 1)));
    pass(5);
    keep_busy(loader, 1, 1);
    keep_busy(waker, 1, 1);
    pass(5);
    LIST_EACH (replica, &loader->planned->replicas, struct plan_replica, link)
        machine.sim.plan.gpus[__builtin_ctzll(replica->gpu_mask)].is_unresponsive =
            replica->state == PLAN_PARKED;
    struct plan_gpu *spare = machine.sim.plan.gpus;
    while (spare->is_unresponsive || machine.sim.seats[spare->number])
        spare++;
    spare->is_unresponsive = true;
    keep_busy(loader, 40, 1);
    keep_busy(waker, 20, 1);
    pass(1);
    spare->is_unresponsive = false;
    pass(5);
    assert_int_equal(count(waker, PLAN_AWAKE), 2);
    assert_int_equal(times(loader, PLAN_START), 2);
}

/* ---- Turns ---- */

static void a_seat_passes_on_the_moment_that_its_holder_is_done(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *a = deploy_quick("a", 1, 15), *b = deploy_quick("b", 1, 15);

    for (int i = 0; i < 2; i++, pass(5)) {
        call(a);
        call(b);
    }
    send_requests(a, 1, 0.06);
    assert_int_equal(llround(1000 * call(b)), 200 + 60 + 200);
}

static void a_client_that_sends_as_it_is_answered_keeps_its_seat_for_a_turn(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *a = deploy("a", model(1, 0, 1)), *b = deploy("b", model(1, 0, 1));

    keep_busy(b, 2, 0.1);
    while (machine.sim.now_ns < SECONDS(100)) {
        call(a);
        pass(0.01);
    }
    assert_true(ended(a, SIM_ANSWERED) > 100 * times(a, PLAN_WAKE));
}

static void slow_swaps_lengthen_turns_so_that_no_queue_grows_for_ever(void **state)
{
    (void)state;
    machine.sim.plan.can_park = false;
    add_gpus(1);
    struct sim_deployment *a = deploy_quick("a", 1, 30), *b = deploy_quick("b", 1, 30);

    for (int i = 0; i < 3600; i++, pass(1)) {
        send_requests(a, 1, 0.3);
        send_requests(b, 1, 0.3);
    }
    assert_true(a->waiting < 150 && b->waiting < 150); /* The requests that arrive in one round. */
}

static void a_flood_keeps_no_one_waiting_beyond_max_wait_where_swaps_are_quick(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *a = deploy_quick("a", 1, 3), *b = deploy_quick("b", 1, 3);

    keep_busy(a, 500, 1);
    keep_busy(b, 500, 1);
    pass(30);
    for (int i = 0; i < 60; i++) {
        unsigned before[] = {ended(a, SIM_ANSWERED), ended(b, SIM_ANSWERED)};
        pass(10 + 3);
        assert_true(ended(a, SIM_ANSWERED) > before[0] && ended(b, SIM_ANSWERED) > before[1]);
    }
}

/* ---- What stays parked ---- */

static void apps_that_go_round_keep_the_same_ones_parked(void **state)
{
    static const char *const names[] = {"a", "b", "c", "d", "e", "f"};
    struct sim_deployment *apps[COUNT_OF(names)];
    unsigned parks = 0, wakes = 0;

    (void)state;
    add_gpus(1);
    machine.sim.plan.host_budget_bytes = GIB(4 * 5 + 1);
    for (size_t i = 0; i < COUNT_OF(apps); i++)
        apps[i] = deploy_quick(names[i], 1, 3);
    for (size_t i = 0; i < 20 * COUNT_OF(apps); i++)
        call(apps[i % COUNT_OF(apps)]);
    for (size_t i = 0; i < COUNT_OF(apps); i++) {
        parks += times(apps[i], PLAN_PARK);
        wakes += times(apps[i], PLAN_WAKE);
    }
    assert_true(wakes >= 20 * COUNT_OF(apps) / 2);
    assert_true(parks <= wakes + COUNT_OF(apps));
}

static void a_replica_in_demand_is_parked_in_place_of_one_long_unused(void **state)
{
    (void)state;
    add_gpus(1);
    machine.sim.plan.host_budget_bytes = GIB(5 + 1);
    struct sim_deployment *old = deploy_quick("old", 1, 3), *hot = deploy_quick("hot", 1, 3);

    call(old);
    for (int i = 0; i < 60; i++, pass(10))
        call(hot);
    call(deploy_quick("new", 1, 3));
    assert_true(count(hot, PLAN_PARKED) && !count(old, PLAN_PARKED));
}

static void a_replica_is_not_evicted_until_it_is_known_what_parking_it_takes(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *a = deploy_quick("a", 1, 3), *b = deploy_quick("b", 1, 3);

    call(a);
    a->planned->is_measured = false; /* The server measures a moment after a replica is awake. */
    a->planned->gpu_bytes = 0;
    send_requests(b, 1, 0);
    pass(1);
    plan_on_measured(a->planned, a->model.gpu_bytes, a->model.host_bytes);
    pass(5);
    assert_true(ended(b, SIM_ANSWERED) && count(a, PLAN_PARKED));
}

static void a_parked_replica_is_dropped_rather_than_wait_for_what_a_drain_leaves_over(void **state)
{
    (void)state;
    struct sim_model large = model(1, 0, 1), brief = model(0, 0, 1);
    large.host_bytes = GIB(4);
    brief.resources.scaling.zero_delay_ns = SECONDS(1);
    add_gpus(1);
    struct sim_deployment *cpu = deploy("cpu", brief), *video = deploy("video", large);
    struct sim_deployment *next = deploy_quick("next", 1, 3);

    call(cpu);
    call(deploy_quick("unused", 1, 3));
    call(next);
    video->planned->park_not_before_ns = NEVER;
    send_requests(video, 1, 500);
    pass(10);
    machine.sim.plan.host_budget_bytes = machine.sim.host_bytes;
    send_requests(next, 1, 0);
    pass(30);
    assert_true(call(cpu) < 4);
}

static void a_last_replica_that_is_no_longer_needed_is_parked(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *app = deploy_quick("app", 1, 30);

    call(app);
    pass(601);
    assert_int_equal(machine.sim.seats[0], 0);
    assert_int_equal(llround(1000 * call(app)), 100);
    pass(86400 + 1);
    assert_int_equal(machine.sim.plan.replica_count, 0);
}

static void a_replica_that_would_be_dropped_at_once_is_not_parked(void **state)
{
    (void)state;
    struct sim_model brief = model(1, 0, 1), lender = model(1, 1, 1);
    brief.resources.scaling.parked_ns = lender.resources.scaling.parked_ns = SECONDS(1);
    add_gpus(2);
    struct sim_deployment *a = deploy("a", brief), *minimum = deploy("minimum", lender);

    call(a);
    pass(10);
    call(deploy("wide", model(2, 0, 1)));
    assert_int_equal(times(a, PLAN_PARK), 0);
    assert_int_equal(times(minimum, PLAN_PARK), 1);
}

/* ---- An unresponsive driver ---- */

static void an_unresponsive_gpu_keeps_its_replicas_and_no_one_is_refused_for_its_sake(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *wide = deploy("wide", model(2, 0, 1)), *b = deploy("b", model(1, 0, 1));

    call(wide);
    machine.sim.plan.gpus[1].is_unresponsive = true;
    send_requests(b, 1, 1);
    machine.healthy_since_ns = NEVER;
    for (int i = 0; i < 10; i++, pass(10))
        assert_float_equal(call(wide), 0, 0);
    machine.sim.plan.gpus[1].is_unresponsive = false;
    pass(10);
    assert_int_equal(ended(b, SIM_ANSWERED), 1);
}

static void a_replica_on_an_unresponsive_gpu_outlasts_its_downscale_delay(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *app = deploy_quick("app", 1, 3);

    call(app);
    machine.sim.plan.gpus[0].is_unresponsive = true;
    pass(700);
    assert_float_equal(call(app), 0, 0);
}

static void a_deadlock_is_broken_beside_an_unresponsive_gpu(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *caller = deploy_quick("caller", 1, 3);
    sim_add_call(caller, deploy_quick("callee", 1, 3), false);

    machine.sim.plan.gpus[1].is_unresponsive = true;
    send_requests(caller, 1, 0);
    pass(3 + 10 + 1);
    assert_int_equal(ended(caller, SIM_REFUSED), 1);
}

static void a_replica_that_has_lost_one_gpu_gives_up_the_other(void **state)
{
    (void)state;
    add_gpus(2);
    call(deploy("wide", model(2, 1, 1)));
    machine.sim.plan.gpus[1].is_unresponsive = true;
    machine.sim.plan.gpus[1].foreign_bytes = GIB(16);
    assert_true(call(deploy_quick("other", 1, 3)) < 5);
}

static void requests_that_only_a_lost_gpu_could_serve_are_refused(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *app = deploy("app", model(1, 0, 1));

    machine.sim.plan.gpus[0].is_unresponsive = true;
    machine.sim.plan.gpus[0].foreign_bytes = GIB(16);
    machine.healthy_since_ns = NEVER;
    send_requests(app, 1, 1);
    pass(60);
    assert_int_equal(ended(app, SIM_REFUSED), 1);
    assert_event("GPU 0 does not answer");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        EXAMPLE(a_parked_app_waits_in_line_for_its_gpu_and_does_not_load_on_an_empty_one),
        EXAMPLE(an_idle_apps_gpu_is_taken_once_a_request_proves_long),
        EXAMPLE(an_app_that_was_very_busy_keeps_its_gpu_for_no_more_than_max_wait),
        EXAMPLE(a_slow_load_is_put_off_for_longer),
        EXAMPLE(a_request_that_ends_sooner_than_a_load_is_waited_for),
        EXAMPLE(rare_apps_stop_swapping_beside_an_empty_gpu),
        EXAMPLE(a_replica_that_is_replaced_as_it_drains_is_not_parked),
        EXAMPLE(a_gpu_that_is_kept_for_a_wide_app_is_used_until_the_other_is_free),
        EXAMPLE(a_seat_passes_on_the_moment_that_its_holder_is_done),
        EXAMPLE(a_client_that_sends_as_it_is_answered_keeps_its_seat_for_a_turn),
        EXAMPLE(slow_swaps_lengthen_turns_so_that_no_queue_grows_for_ever),
        EXAMPLE(a_flood_keeps_no_one_waiting_beyond_max_wait_where_swaps_are_quick),
        EXAMPLE(apps_that_go_round_keep_the_same_ones_parked),
        EXAMPLE(a_replica_in_demand_is_parked_in_place_of_one_long_unused),
        EXAMPLE(a_last_replica_that_is_no_longer_needed_is_parked),
        EXAMPLE(a_replica_that_would_be_dropped_at_once_is_not_parked),
        EXAMPLE(an_unresponsive_gpu_keeps_its_replicas_and_no_one_is_refused_for_its_sake),
        EXAMPLE(requests_that_only_a_lost_gpu_could_serve_are_refused),
        EXAMPLE(a_gpu_in_light_use_is_taken_after_max_wait_rather_than_wait_for_a_long_request),
        EXAMPLE(the_other_gpu_of_a_wide_replica_that_drains_does_not_pass_for_free),
        EXAMPLE(an_app_whose_load_time_is_not_known_does_not_use_it),
        EXAMPLE(backfills_never_overlap_for_ever),
        EXAMPLE(a_load_that_has_just_begun_gives_way_to_a_fair_share),
        EXAMPLE(a_free_seat_goes_to_one_that_can_wake_there_before_one_that_must_load),
        EXAMPLE(a_replica_is_not_evicted_until_it_is_known_what_parking_it_takes),
        EXAMPLE(a_parked_replica_is_dropped_rather_than_wait_for_what_a_drain_leaves_over),
        EXAMPLE(a_replica_on_an_unresponsive_gpu_outlasts_its_downscale_delay),
        EXAMPLE(a_deadlock_is_broken_beside_an_unresponsive_gpu),
        EXAMPLE(a_replica_that_has_lost_one_gpu_gives_up_the_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
