/* Who gets room on GPUs and on the host, and who gives it up. */
#include "planner_examples.h"

#include "policy/planner/feasibility.h"

#include <stdlib.h>
#include <string.h>

static struct sim_model pinned(struct sim_model unpinned)
{
    unpinned.resources.is_pinned = true;
    return unpinned;
}

static struct sim_model weighing(uint64_t gpu_gib, struct sim_model light)
{
    light.gpu_bytes = GIB(gpu_gib);
    return light;
}

static struct sim_model loading_in(uint64_t load_s, struct sim_model quick)
{
    quick.load_ns = SECONDS(load_s);
    return quick;
}

/* ---- Limits ---- */

static void no_share_spans_two_gpus(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *app = deploy("app", model(0.6, 3, 3));

    pass(60);
    assert_int_equal(present(app), 2);
    assert_event("app waits for a seat: GPU 0 is held by app (1 replica); GPU 1 is held by app");
}

static void an_idle_half_makes_way_for_a_share_that_fits_beside_neither(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *a = deploy("a", model(0.5, 0, 1)), *b = deploy("b", model(0.5, 0, 1));
    struct sim_deployment *large = deploy("large", model(0.8, 0, 1));

    call(a);
    call(b);
    pass(5);
    assert_true(machine.sim.seats[0] == 1 && machine.sim.seats[1] == 1);
    assert_float_equal(call(large), 3.5, 0);
    assert_int_equal(present(a) + present(b), 1);
}

static void measured_bytes_limit_a_gpu_whose_shares_would_fit(void **state)
{
    (void)state;
    add_gpus(1);
    machine.sim.plan.gpus[0].foreign_bytes = GIB(3);
    struct sim_deployment *app = deploy("app", model(0.1, 5, 5));

    pass(60);
    assert_int_equal(present(app), 3);
    assert_event("has 1 GiB free of the 4 GiB needed (other programs hold 3 GiB)");
}

static void declared_bytes_stand_in_for_measured_ones(void **state)
{
    (void)state;
    struct sim_model greedy = model(0.1, 5, 5);
    greedy.resources.gpu_bytes = GIB(7);
    add_gpus(1);
    struct sim_deployment *app = deploy("app", greedy);

    pass(60);
    assert_int_equal(present(app), 2);
}

static void an_exclusive_gpu_takes_one_replica(void **state)
{
    (void)state;
    add_gpus(1);
    machine.sim.plan.gpus[0].is_exclusive = true;
    struct sim_deployment *app = deploy("app", model(0.25, 2, 2));

    pass(60);
    assert_int_equal(present(app), 1);
}

static void host_memory_limits_replicas_and_an_idle_one_gives_it_up(void **state)
{
    (void)state;
    machine.sim.plan.host_budget_bytes = GIB(3);
    struct sim_deployment *a = deploy("a", model(0, 0, 8)), *b = deploy("b", model(0, 0, 1));

    call(b);
    keep_busy(a, 8, 1);
    pass(60);
    assert_int_equal(present(a), 3);
    assert_int_equal(present(b), 0);
    assert_event("a waits for memory");
}

static void a_constructor_that_runs_out_of_memory_gets_room_made_for_it(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *a = deploy("a", weighing(6, model(0.25, 0, 1)));
    struct sim_deployment *b = deploy("b", weighing(12, model(0.25, 0, 1)));

    call(a);
    call(b);
    assert_int_equal(times(b, PLAN_START), 2);
    assert_int_equal(count(a, PLAN_PARKED), 1);
}

static void the_room_made_for_a_constructor_is_kept_until_it_has_been_measured(void **state)
{
    struct sim_model large = weighing(12, model(0.25, 0, 1));

    (void)state;
    large.measure_ns = MS(100);
    add_gpus(1);
    machine.sim.plan.can_park = false;
    struct sim_deployment *a = deploy("a", weighing(6, model(0.25, 1, 1))), *b = deploy("b", large);

    pass(10);
    keep_busy(b, 1, 1);
    pass(30);
    assert_int_equal(times(b, PLAN_START), 2);
    assert_int_equal(times(a, PLAN_START), 1);
    assert_int_equal(b->planned->failed_gpu_bytes, 0);
}

static void running_out_of_memory_later_moves_a_neighbour(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *a = deploy("a", model(0.5, 0, 1)), *b = deploy("b", model(0.5, 0, 1));

    call(a);
    call(b);
    sim_overflow(first_replica(b));
    assert_int_equal(count(a, PLAN_PARKING), 1);
    assert_true(b->planned->gpu_bytes > GIB(12));
}

static void a_first_measurement_does_not_undo_running_out_of_memory(void **state)
{
    struct sim_model late = model(0.5, 0, 1);

    (void)state;
    late.measure_ns = SECONDS(5);
    add_gpus(1);
    struct sim_deployment *a = deploy("a", model(0.5, 1, 1)), *b = deploy("b", late);

    pass(10);
    call(b);
    assert_false(b->planned->is_measured);
    sim_overflow(first_replica(b));
    keep_busy(b, 1, 1);
    pass(30);
    assert_true(b->planned->is_measured && b->planned->gpu_bytes > GIB(12));
    assert_int_equal(present(a), 0);
}

/* ---- When room is short ---- */

static void the_longest_idle_replica_leaves_at_once(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *a = deploy("a", model(0.5, 0, 1)), *b = deploy("b", model(0.5, 0, 1));
    struct sim_deployment *c = deploy("c", model(0.5, 0, 1));

    call(a);
    call(b);
    pass(5);
    call(a);
    pass(5);
    send_requests(c, 1, 1);
    assert_int_equal(count(b, PLAN_PARKING), 1);
    assert_int_equal(present(a), 1);
    assert_event("b parks a replica on GPU 0: it has been idle for 10.0 s, and c needs the room");
}

static void a_busy_app_takes_every_idle_seat_and_shares_them_fairly_with_the_next(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *a = deploy("a", model(0.5, 0, 4)), *b = deploy("b", model(0.5, 0, 4));

    keep_busy(a, 8, 1);
    pass(40);
    assert_int_equal(present(a), 4);
    keep_busy(b, 8, 1);
    pass(40);
    assert_true(present(a) == 2 && present(b) == 2);
    keep_busy(a, 0, 0);
    pass(15);
    assert_int_equal(present(b), 4);
}

static void a_minimum_comes_before_growth(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *a = deploy("a", model(0.5, 0, 4)), *b = deploy("b", model(0.5, 3, 3));

    keep_busy(a, 8, 1);
    pass(120);
    assert_true(present(a) == 1 && present(b) == 3);
}

static void a_running_request_is_never_cut_off(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *a = deploy("a", model(1, 0, 1)), *b = deploy("b", model(1, 0, 1));

    send_requests(a, 1, 100);
    pass(10);
    assert_float_equal(call(b), 93 + 0.5 + 3, 0);
    assert_int_equal(ended(a, SIM_ANSWERED), 1);
}

static void a_surplus_replica_that_is_loading_goes_before_one_that_is_working(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *a = deploy("a", loading_in(30, model(0.5, 0, 2)));
    struct sim_deployment *b = deploy("b", model(0.5, 0, 1));

    keep_busy(a, 8, 1);
    pass(40);
    assert_int_equal(count(a, PLAN_STARTING), 1);
    assert_float_equal(call(b), 3.5, 0);
    assert_int_equal(count(a, PLAN_AWAKE), 1);
}

static void the_odd_seat_goes_to_the_much_longer_queue(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *a = deploy("a", model(0.3, 0, 2)), *b = deploy("b", model(0.3, 0, 2));

    keep_busy(b, 2, 1);
    pass(40);
    keep_busy(b, 1, 1);
    keep_busy(a, 2, 1);
    pass(60);
    keep_busy(b, 2, 1);
    pass(40);
    assert_true(present(a) == 2 && present(b) == 1);
    keep_busy(b, 10, 1);
    pass(5);
    assert_true(present(a) == 1 && present(b) == 2);
}

static void one_victim_serves_for_both_a_seat_and_host_memory(void **state)
{
    (void)state;
    machine.sim.plan.host_budget_bytes = GIB(2);
    add_gpus(1);
    struct sim_deployment *cpu = deploy("cpu", model(0, 0, 1)), *a = deploy("a", model(1, 0, 1));
    struct sim_deployment *b = deploy("b", model(1, 0, 1));

    call(cpu);
    call(a);
    call(b);
    pass(5);
    call(a);
    assert_int_equal(times(cpu, PLAN_STOP), 0);
}

static void several_gpus_are_taken_only_when_all_can_be(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *a = deploy("a", model(1, 2, 2)), *wide = deploy("wide", model(2, 0, 1));

    pass(6);
    keep_busy(a, 4, 0.1);
    send_requests(wide, 1, 1);
    pass(0.5);
    assert_int_equal(present(a), 2);
    assert_event("wide waits for its turn: a has the room now");
    pass(15);
    assert_int_equal(ended(wide, SIM_ANSWERED), 1);
}

static void an_unmeasured_replica_is_not_tried_in_room_that_another_is_waiting_for(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_model declared = weighing(15, model(0.5, 0, 1));
    declared.resources.gpu_bytes = GIB(15);
    struct sim_deployment *a = deploy("a", model(0.25, 0, 1)), *large = deploy("large", declared);
    struct sim_deployment *late = deploy("late", model(0.25, 0, 1));

    send_requests(a, 1, 5);
    pass(4);
    send_requests(large, 1, 1);
    pass(0.1);
    send_requests(late, 1, 1);
    pass(3);
    assert_int_equal(present(late), 0);
    pass(3);
    assert_int_equal(present(large), 1);
}

/* ---- Lending ---- */

static void a_minimum_lends_its_seat_and_has_it_back_once_the_borrower_is_done(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *lender = deploy("lender", model(1, 1, 1));
    struct sim_deployment *borrower = deploy("borrower", model(1, 0, 1));

    pass(10);
    call(borrower);
    assert_event("lender parks a replica on GPU 0: it lends the room to borrower, which has none");
    pass(5);
    assert_int_equal(present(lender), 0);
    pass(10);
    assert_int_equal(present(lender), 1);
}

static void a_lender_with_requests_does_not_wait_so_long(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *lender = deploy("lender", model(1, 1, 1));
    struct sim_deployment *borrower = deploy("borrower", model(1, 0, 1));

    pass(10);
    call(borrower);
    pass(2);
    assert_float_equal(call(lender), 1, 0);
}

static void what_is_pinned_is_never_lent(void **state)
{
    (void)state;
    add_gpus(1);
    deploy("owner", pinned(model(0.5, 1, 1)));
    struct sim_deployment *a = deploy("a", model(0.5, 0, 2));

    keep_busy(a, 8, 1);
    pass(120);
    assert_int_equal(present(a), 1);
    assert_event("a waits for a seat: GPU 0 is held by owner (1 replica, pinned), a (1 replica)");
}

static void minimums_do_not_take_initial_replicas_from_each_other(void **state)
{
    (void)state;
    struct sim_model warm = loading_in(1, model(1, 0, 3));
    warm.resources.scaling.initial_replicas = 3;
    add_gpus(2);
    struct sim_deployment *a = deploy("a", warm);
    deploy("slow", loading_in(60, model(1, 1, 1)));
    deploy("small", model(0.5, 1, 1));

    pass(59);
    assert_int_equal(times(a, PLAN_START), 1);
}

/* ---- Turns ---- */

static void two_busy_apps_on_one_seat_spend_most_of_the_time_working(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *a = deploy("a", model(1, 0, 1)), *b = deploy("b", model(1, 0, 1));

    keep_busy(a, 2, 0.1);
    keep_busy(b, 2, 0.1);
    pass(600);
    assert_in_range(ended(a, SIM_ANSWERED), 2250, 3000);
    assert_in_range(ended(b, SIM_ANSWERED), 2250, 3000);
}

static void max_wait_cuts_short_a_turn_that_slow_swaps_would_make_long(void **state)
{
    (void)state;
    machine.sim.plan.can_park = false;
    add_gpus(1);
    struct sim_deployment *a = deploy("a", loading_in(8, model(1, 0, 1)));
    struct sim_deployment *b = deploy("b", loading_in(8, model(1, 0, 1)));

    keep_busy(a, 2, 0.1);
    pass(9);
    assert_float_equal(call(b), 10 + 0.5 + 8, 0.4);
}

static void no_one_takes_turns_for_ever_beside_a_free_gpu(void **state)
{
    (void)state;
    add_gpus(2);
    struct sim_deployment *a = deploy("a", loading_in(30, model(1, 0, 1)));
    struct sim_deployment *b = deploy("b", loading_in(30, model(1, 0, 1)));

    machine.sim.plan.gpus[1].foreign_bytes = GIB(16);
    call(a);
    call(b);
    machine.sim.plan.gpus[1].foreign_bytes = 0;
    keep_busy(a, 1, 0.1);
    keep_busy(b, 1, 0.1);
    pass(120);
    assert_true(machine.sim.seats[0] == 1 && machine.sim.seats[1] == 1);
}

static void a_long_line_is_served_in_order(void **state)
{
    (void)state;
    static const char *const names[] = {"a", "b", "c", "d", "e", "f"};
    struct sim_deployment *apps[COUNT_OF(names)];

    add_gpus(1);
    for (size_t i = 0; i < COUNT_OF(apps); i++)
        apps[i] = deploy(names[i], model(1, 0, 1));
    for (size_t i = COUNT_OF(apps); i-- > 0; pass(0.1))
        send_requests(apps[i], 1, 0.1);
    pass(120);
    for (size_t i = 1; i < COUNT_OF(apps); i++)
        assert_true(longest_wait_s(apps[i - 1]) > longest_wait_s(apps[i]));
}

/* ---- Parking ---- */

static void a_parked_app_is_back_within_a_swap_while_another_is_busy_on_every_seat(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *a = deploy("a", model(0.5, 0, 2)), *b = deploy("b", model(0.5, 0, 2));

    call(a);
    keep_busy(b, 8, 0.2);
    pass(60);
    assert_int_equal(present(b), 2);
    assert_true(call(a) <= 1.2);
    assert_int_equal(times(a, PLAN_START), 1);
}

static void an_extra_parked_replica_is_dropped_before_an_only_one(void **state)
{
    (void)state;
    machine.sim.plan.host_budget_bytes = GIB(18);
    add_gpus(1);
    struct sim_deployment *rare = deploy("rare", model(1, 0, 1)),
                          *wide = deploy("wide", model(0.5, 0, 2));
    struct sim_deployment *c = deploy("c", model(1, 0, 1)), *d = deploy("d", model(1, 0, 1));

    call(rare);
    send_requests(wide, 20, 1);
    pass(30);
    call(c);
    assert_int_equal(count(wide, PLAN_PARKED), 2);
    call(d);
    assert_int_equal(count(wide, PLAN_PARKED), 1);
    assert_int_equal(count(rare, PLAN_PARKED), 1);
}

static unsigned parks_to_make_way(struct sim_model holder)
{
    add_gpus(1);
    struct sim_deployment *a = deploy("a", holder), *b = deploy("b", model(1, 0, 1));

    for (int round = 0; round < 3; round++) {
        call(a);
        call(b);
    }
    return times(a, PLAN_PARK);
}

static void a_replica_is_stopped_if_the_driver_cannot_park(void **state)
{
    (void)state;
    machine.sim.plan.can_park = false;
    assert_int_equal(parks_to_make_way(model(1, 0, 1)), 0);
}

static void a_replica_is_stopped_if_the_host_has_no_memory_to_spare(void **state)
{
    (void)state;
    machine.sim.plan.host_budget_bytes = GIB(4);
    assert_int_equal(parks_to_make_way(model(1, 0, 1)), 0);
}

static void a_replica_is_stopped_once_parking_has_proved_slower_than_starting(void **state)
{
    (void)state;
    struct sim_model sluggish = model(1, 0, 1);
    sluggish.park_ns = SECONDS(5);
    assert_int_equal(parks_to_make_way(sluggish), 1);
}

static bool parking_hangs(struct sim_replica *replica, uint64_t *takes_ns)
{
    if (replica->planned->state == PLAN_PARKING)
        *takes_ns = SECONDS(5);
    return replica->planned->state == PLAN_PARKING;
}

static void a_replica_is_stopped_once_parking_has_failed(void **state)
{
    (void)state;
    machine.sim.hooks.will_fail = parking_hangs;
    assert_int_equal(parks_to_make_way(model(1, 0, 1)), 1);
}

/* ---- What can never fit ---- */

static void assert_misfit(const char *words)
{
    char *message = feasibility_check(&machine.sim.plan);

    assert_non_null(message);
    assert_non_null(strstr(message, words));
    free(message);
}

static void too_many_gpus_are_an_error_at_start(void **state)
{
    (void)state;
    add_gpus(1);
    deploy("wide", model(2, 0, 1));
    assert_misfit("wide asks for 2 GPUs for each replica, and there is 1");
}

static void a_seat_that_pins_hold_for_good_is_an_error_at_start(void **state)
{
    (void)state;
    add_gpus(1);
    deploy("owner", pinned(model(0.5, 2, 2)));
    deploy("guest", model(0.5, 0, 1));
    assert_misfit("guest can never have a seat, because pinned replicas hold the GPUs");
}

static void a_caller_that_cannot_sit_beside_its_callee_is_an_error_at_start(void **state)
{
    (void)state;
    add_gpus(1);
    sim_add_call(deploy("caller", model(0.6, 0, 1)), deploy("callee", model(0.6, 0, 1)), true);
    assert_misfit("caller can never run");
}

static void bytes_that_turn_out_not_to_fit_refuse_requests_with_the_reason(void **state)
{
    (void)state;
    add_gpus(1);
    deploy("owner", pinned(weighing(10, model(0.5, 1, 1))));
    struct sim_deployment *guest = deploy("guest", weighing(10, model(0.5, 0, 1)));

    pass(10);
    send_requests(guest, 1, 1);
    pass(15);
    assert_int_equal(ended(guest, SIM_REFUSED), 1);
    assert_event("guest cannot get a replica: GPU 0 is held by owner (1 replica, pinned)");
}

static void what_never_fits_is_refused_although_others_are_waiting_ahead_of_it(void **state)
{
    (void)state;
    struct sim_model large = weighing(15, model(1, 0, 1));
    large.resources.gpu_bytes = large.gpu_bytes;
    add_gpus(1);
    machine.sim.plan.gpus[0].foreign_bytes = GIB(5);
    struct sim_deployment *big = deploy("big", large);

    send_requests(deploy("stream", model(1, 0, 1)), 1, 5000);
    send_requests(deploy("next", model(1, 0, 1)), 1, 0);
    pass(5);
    send_requests(big, 1, 0);
    pass(11);
    assert_int_equal(ended(big, SIM_REFUSED), 1);
}

static void memory_that_is_late_to_come_free_refuses_no_request(void **state)
{
    (void)state;
    add_gpus(1);
    struct sim_deployment *a = deploy("a", model(1, 0, 1)), *b = deploy("b", model(1, 0, 1));

    call(b);
    send_requests(a, 1, 60);
    pass(10);
    send_requests(b, 1, 0);
    while (count(a, PLAN_PARKED) + ended(a, SIM_ANSWERED) == 0)
        pass(0.1);
    machine.sim.plan.gpus[0].foreign_bytes = GIB(15);
    pass(1.5);
    machine.sim.plan.gpus[0].foreign_bytes = 0;
    pass(5);
    assert_int_equal(ended(b, SIM_ANSWERED), 2);
}

static void a_replica_that_is_exiting_is_waited_for_and_its_idle_neighbour_stays(void **state)
{
    (void)state;
    struct sim_model quick = model(0.5, 0, 1);
    quick.load_ns = MS(100);
    quick.stop_ns = SECONDS(1);
    add_gpus(1);
    struct sim_deployment *neighbour = deploy("neighbour", quick), *app = deploy("app", quick);

    call(neighbour);
    call(app);
    pass(5);
    sim_crash(first_replica(app));
    call(app);
    assert_int_equal(present(neighbour), 1);
}

static void a_declared_hundredth_is_a_share_like_any_other(void **state)
{
    struct sim_model tiny = model(0.01, 1, 1);
    struct sim_deployment *last = NULL;

    (void)state;
    add_gpus(1);
    tiny.gpu_bytes = MIB(100);
    for (int i = 0; i < 5; i++)
        last = deploy("tiny", tiny);
    pass(1);
    assert_int_equal(count(last, PLAN_STARTING), 1);
}

static void a_refusal_for_host_memory_does_not_name_the_gpu(void **state)
{
    struct sim_model large = model(0, 1, 1);

    (void)state;
    add_gpus(1);
    machine.sim.plan.host_budget_bytes = GIB(4) + MIB(500);
    struct sim_deployment *app = deploy("app", model(1, 0, 1));
    call(app);
    large.resources.is_pinned = true;
    large.host_bytes = GIB(4);
    deploy("large", large);
    pass(7200);
    send_requests(app, 1, 1);
    pass(60);
    assert_event("app cannot get a replica: a replica takes 1 GiB of host memory");
}

static void host_memory_that_a_parking_replica_holds_is_worth_waiting_for(void **state)
{
    struct sim_model slow = model(1, 0, 1), large = model(0, 0, 1);

    (void)state;
    add_gpus(1);
    machine.sim.plan.host_budget_bytes = GIB(7);
    slow.load_ns = SECONDS(600);
    slow.park_ns = SECONDS(50);
    large.host_bytes = GIB(3);
    large.resources.scaling.down_delay_ns = 0;
    struct sim_deployment *cpu = deploy("cpu", large), *holder = deploy("holder", slow);
    call(cpu);
    call(holder);
    deploy("other", model(1, 1, 1));
    for (int i = 0; i < 100 && !count(holder, PLAN_PARKING); i++)
        pass(1);
    assert_int_equal(count(holder, PLAN_PARKING), 1);
    send_requests(cpu, 1, 1);
    pass(120);
    assert_int_equal(ended(cpu, SIM_ANSWERED), 2);
}

static void an_unresponsive_gpu_gets_no_replica_however_small_the_guess(void **state)
{
    (void)state;
    add_gpus(2);
    call(deploy("idle", model(1, 0, 1)));
    machine.sim.plan.gpus[1].is_unresponsive = true;
    machine.sim.plan.gpus[1].foreign_bytes = GIB(16);
    pass(10);

    struct sim_deployment *fresh = deploy("fresh", model(1, 0, 1));
    call(fresh);
    assert_int_equal(first_replica(fresh)->planned->gpu_mask, 1);
    assert_int_equal(times(fresh, PLAN_START), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        EXAMPLE(no_share_spans_two_gpus),
        EXAMPLE(an_idle_half_makes_way_for_a_share_that_fits_beside_neither),
        EXAMPLE(measured_bytes_limit_a_gpu_whose_shares_would_fit),
        EXAMPLE(declared_bytes_stand_in_for_measured_ones),
        EXAMPLE(an_exclusive_gpu_takes_one_replica),
        EXAMPLE(host_memory_limits_replicas_and_an_idle_one_gives_it_up),
        EXAMPLE(a_constructor_that_runs_out_of_memory_gets_room_made_for_it),
        EXAMPLE(the_room_made_for_a_constructor_is_kept_until_it_has_been_measured),
        EXAMPLE(running_out_of_memory_later_moves_a_neighbour),
        EXAMPLE(a_first_measurement_does_not_undo_running_out_of_memory),
        EXAMPLE(the_longest_idle_replica_leaves_at_once),
        EXAMPLE(a_busy_app_takes_every_idle_seat_and_shares_them_fairly_with_the_next),
        EXAMPLE(a_minimum_comes_before_growth),
        EXAMPLE(a_running_request_is_never_cut_off),
        EXAMPLE(a_surplus_replica_that_is_loading_goes_before_one_that_is_working),
        EXAMPLE(the_odd_seat_goes_to_the_much_longer_queue),
        EXAMPLE(one_victim_serves_for_both_a_seat_and_host_memory),
        EXAMPLE(several_gpus_are_taken_only_when_all_can_be),
        EXAMPLE(an_unmeasured_replica_is_not_tried_in_room_that_another_is_waiting_for),
        EXAMPLE(a_minimum_lends_its_seat_and_has_it_back_once_the_borrower_is_done),
        EXAMPLE(a_lender_with_requests_does_not_wait_so_long),
        EXAMPLE(what_is_pinned_is_never_lent),
        EXAMPLE(minimums_do_not_take_initial_replicas_from_each_other),
        EXAMPLE(two_busy_apps_on_one_seat_spend_most_of_the_time_working),
        EXAMPLE(max_wait_cuts_short_a_turn_that_slow_swaps_would_make_long),
        EXAMPLE(no_one_takes_turns_for_ever_beside_a_free_gpu),
        EXAMPLE(a_long_line_is_served_in_order),
        EXAMPLE(a_parked_app_is_back_within_a_swap_while_another_is_busy_on_every_seat),
        EXAMPLE(an_extra_parked_replica_is_dropped_before_an_only_one),
        EXAMPLE(a_replica_is_stopped_if_the_driver_cannot_park),
        EXAMPLE(a_replica_is_stopped_if_the_host_has_no_memory_to_spare),
        EXAMPLE(a_replica_is_stopped_once_parking_has_proved_slower_than_starting),
        EXAMPLE(a_replica_is_stopped_once_parking_has_failed),
        EXAMPLE(too_many_gpus_are_an_error_at_start),
        EXAMPLE(a_seat_that_pins_hold_for_good_is_an_error_at_start),
        EXAMPLE(a_caller_that_cannot_sit_beside_its_callee_is_an_error_at_start),
        EXAMPLE(bytes_that_turn_out_not_to_fit_refuse_requests_with_the_reason),
        EXAMPLE(a_declared_hundredth_is_a_share_like_any_other),
        EXAMPLE(a_refusal_for_host_memory_does_not_name_the_gpu),
        EXAMPLE(host_memory_that_a_parking_replica_holds_is_worth_waiting_for),
        EXAMPLE(an_unresponsive_gpu_gets_no_replica_however_small_the_guess),
        EXAMPLE(what_never_fits_is_refused_although_others_are_waiting_ahead_of_it),
        EXAMPLE(memory_that_is_late_to_come_free_refuses_no_request),
        EXAMPLE(a_replica_that_is_exiting_is_waited_for_and_its_idle_neighbour_stays),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
