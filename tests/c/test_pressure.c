/* Pressure, admission, culprits and estimates, driven together as the server drives them. */
#include "base/units.h"
#include "check.h"
#include "policy/memory/admission.h"
#include "policy/memory/pressure.h"

#include <stdlib.h>

struct machine {
    struct plan plan;
    struct pressure pressure;
    struct pressure_facts facts;
    uint64_t now_ns, requests, gpu_bytes;
};

static struct machine machine;

static void empty_machine(void)
{
    machine = (struct machine){.now_ns = SECONDS(1)};
    plan_init(&machine.plan);
    machine.plan.host_budget_bytes = MIB(1000);
}

static int make_machine(void **state)
{
    empty_machine();
    return check_seed(state);
}

static int remove_machine(void **state)
{
    (void)state;
    plan_fini(&machine.plan);
    return 0;
}

enum { STATELESS, WITH_STATE };

static struct plan_deployment *deploy(bool keeps_state)
{
    struct plan_resources resources = {.scaling = {.max_replicas = 10}, .keeps_state = keeps_state};
    return plan_add_deployment(&machine.plan, "a", &resources, machine.now_ns);
}

static void read_memory(struct plan_replica *replica, uint64_t mib)
{
    replica->host_bytes = MIB(mib);
    footprint_observe(&replica->footprint, MIB(mib), machine.now_ns += MS(10));
}

/* Carries out one step, and returns the replica that it stops, if any. A scan takes no time. */
static struct plan_replica *step(void)
{
    LIST_EACH (deployment, &machine.plan.deployments, struct plan_deployment, link)
        estimate_update(deployment, machine.requests, machine.gpu_bytes, machine.now_ns);
    struct pressure_step next =
        pressure_next(&machine.pressure, &machine.plan, machine.facts, machine.now_ns);

    if (next.verb == PRESSURE_SCAN) {
        machine.facts.scanned_ns = machine.now_ns;
        return step();
    }
    if (next.replica)
        plan_on_stopping(next.replica, machine.now_ns);
    free(next.reason);
    return next.replica;
}

static struct plan_replica *start(struct plan_deployment *deployment, uint64_t mib)
{
    struct plan_replica *replica = plan_add_replica(deployment, 0, machine.now_ns);

    plan_on_awake(replica, 0, machine.now_ns);
    replica->footprint.loaded_bytes = MIB(mib);
    replica->footprint.is_first = !deployment->is_measured;
    read_memory(replica, mib);
    plan_on_measured(deployment, 0, MIB(mib));
    return replica;
}

static void begin_request(struct plan_replica *replica, uint64_t mib)
{
    replica->footprint.started++;
    replica->running = 1;
    replica->oldest_ns = replica->footprint.busy_since_ns = machine.now_ns += MS(1);
    read_memory(replica, mib);
}

static void end_request(struct plan_replica *replica, uint64_t mib)
{
    replica->footprint.answered++;
    replica->running = 0;
    replica->footprint.busy_since_ns = 0;
    replica->used_ns = machine.now_ns;
    machine.requests++;
    read_memory(replica, mib);
}

static struct plan_replica *serve(struct plan_replica *replica, uint64_t mib)
{
    begin_request(replica, mib);
    end_request(replica, mib);
    return step();
}

static struct plan_replica *start_warm(struct plan_deployment *deployment, uint64_t mib)
{
    struct plan_replica *replica = start(deployment, mib);

    assert_null(step());
    assert_null(serve(replica, mib));
    return replica;
}

static uint64_t mib_of(const struct plan_replica *replica)
{
    return replica->host_bytes / MIB(1);
}

/* Returns the first replica that is stopped. */
static struct plan_replica *leak(struct plan_replica *replica, uint64_t each_mib)
{
    struct plan_replica *stopped = NULL;

    while (!stopped && mib_of(replica) < 2000)
        stopped = serve(replica, mib_of(replica) + each_mib);
    return stopped;
}

static void pass_time(uint64_t seconds)
{
    for (; seconds; seconds--) {
        machine.now_ns += SECONDS(1);
        assert_null(step());
    }
}

/* ---- Who is stopped ---- */

static void data_that_fits_is_kept_however_fast_it_comes(void **state)
{
    struct plan_replica *replica = start_warm(deploy(WITH_STATE), 10);

    (void)state;
    while (mib_of(replica) < 960)
        assert_null(serve(replica, mib_of(replica) + 50));
    pass_time(100);
    assert_ptr_equal(serve(replica, 980), replica);
}

static void the_replica_that_is_growing_goes_and_not_a_larger_one_that_grew_before(void **state)
{
    struct plan_replica *index = start_warm(deploy(WITH_STATE), 10);
    struct plan_replica *leaky = start_warm(deploy(WITH_STATE), 10);

    (void)state;
    while (mib_of(index) < 900)
        assert_null(serve(index, mib_of(index) + 10));
    assert_ptr_equal(leak(leaky, 1), leaky);
    assert_null(step());
}

static void of_one_deployments_replicas_the_most_grown_goes(void **state)
{
    struct plan_deployment *deployment = deploy(WITH_STATE);
    struct plan_replica *old = start_warm(deployment, 10), *young = start_warm(deployment, 10);

    (void)state;
    assert_null(serve(old, 800));
    assert_ptr_equal(leak(young, 20), old);
}

static void a_leak_that_is_spread_over_many_replicas_ends_within_the_budget(void **state)
{
    struct plan_deployment *deployment = deploy(WITH_STATE);
    struct plan_replica *replicas[100], *stopped = NULL;

    (void)state;
    machine.plan.host_budget_bytes = MIB(10000);
    for (size_t i = 0; i < COUNT_OF(replicas); i++)
        replicas[i] = start_warm(deployment, 90);
    for (size_t turn = 0; !stopped; turn++) {
        struct plan_replica *replica = replicas[turn % COUNT_OF(replicas)];
        assert_true(turn < 800);
        stopped = serve(replica, mib_of(replica) + 1);
    }
}

static void what_has_no_state_goes_before_a_replica_with_state(void **state)
{
    struct plan_replica *idle = start_warm(deploy(STATELESS), 100);
    struct plan_replica *parked = start_warm(deploy(STATELESS), 100);
    struct plan_replica *grown = start_warm(deploy(STATELESS), 10);
    struct plan_replica *kept = start_warm(deploy(WITH_STATE), 100);
    struct plan_replica *leaky = start_warm(deploy(WITH_STATE), 10);
    struct plan_replica *order[] = {grown, parked, idle, leaky};

    (void)state;
    plan_enter(parked, PLAN_PARKED, machine.now_ns);
    plan_enter(kept, PLAN_PARKED, machine.now_ns);
    serve(grown, 50);
    pass_time(3);
    for (size_t i = 0; i < COUNT_OF(order); i++)
        assert_ptr_equal(leak(leaky, 5), order[i]);
}

static void state_is_not_lost_to_scratch_or_to_what_others_take(void **state)
{
    struct plan_replica *replica = start_warm(deploy(WITH_STATE), 10);

    (void)state;
    assert_null(serve(replica, 600));
    begin_request(replica, 1200);
    pass_time(30);
    end_request(replica, 600);
    assert_null(step());

    machine.facts.others_bytes = machine.facts.transient_bytes = MIB(390);
    assert_null(serve(replica, 700));
    machine.facts.others_bytes = machine.facts.droppable_bytes = MIB(290);
    machine.facts.transient_bytes = 0;
    assert_null(serve(replica, 800));
    machine.facts = (struct pressure_facts){0};

    machine.plan.host_budget_bytes = MIB(500);
    assert_null(serve(replica, 800));
    pass_time(100);
}

static void a_stream_that_never_ends_does_not_hide_growth(void **state)
{
    struct plan_replica *replica = start_warm(deploy(WITH_STATE), 10);

    (void)state;
    begin_request(replica, 1100);
    pass_time(60);
    read_memory(replica, 1100);
    assert_ptr_equal(step(), replica);
}

static void a_first_replica_that_proves_too_large_goes_and_not_its_neighbour(void **state)
{
    struct plan_replica *index = start_warm(deploy(WITH_STATE), 10);

    (void)state;
    assert_null(serve(index, 800));
    struct plan_replica *newcomer = start(deploy(WITH_STATE), 300);
    assert_ptr_equal(step(), newcomer);
    assert_null(step());
}

static void max_memory_holds_before_the_first_scan(void **state)
{
    struct plan_deployment *deployment = deploy(WITH_STATE);
    struct plan_replica *replica = plan_add_replica(deployment, 0, machine.now_ns);

    (void)state;
    deployment->resources.max_host_bytes = MIB(50);
    plan_on_awake(replica, 0, machine.now_ns);
    replica->footprint.started = 1;
    footprint_observe_rough(&replica->footprint, MIB(60), machine.now_ns);
    assert_ptr_equal(step(), replica);
}

static void the_oom_victim_is_the_replica_that_is_growing(void **state)
{
    struct plan_replica *index = start_warm(deploy(WITH_STATE), 10);
    struct plan_replica *other = start_warm(deploy(WITH_STATE), 10);

    (void)state;
    serve(index, 700);
    assert_ptr_equal(pressure_find_oom_victim(&machine.plan, false, machine.now_ns), index);
    assert_null(pressure_find_oom_victim(&machine.plan, true, machine.now_ns));
    begin_request(other, 100);
    assert_ptr_equal(pressure_find_oom_victim(&machine.plan, false, machine.now_ns), other);
    end_request(other, 10);
    pass_time(2);
    assert_null(pressure_find_oom_victim(&machine.plan, false, machine.now_ns));

    begin_request(index, 702); /* This replica grew long ago. */
    assert_null(pressure_find_oom_victim(&machine.plan, false, machine.now_ns));
}

/* ---- Who waits ---- */

static void the_rest_join_once_one_has_shown_its_growth_if_they_fit(void **state)
{
    struct plan_deployment *deployment = deploy(WITH_STATE);
    struct plan_replica *first = start(deployment, 10), *second = start(deployment, 10);
    struct plan_replica *third = start(deployment, 10);

    (void)state;
    assert_null(step());
    assert_true(admission_is_open(first));
    assert_false(admission_is_open(second));

    assert_ptr_equal(serve(first, 400), third);
    assert_null(step());
    assert_true(admission_is_open(second));
}

static void a_growing_replica_is_paused_while_another_exits_but_not_for_ever(void **state)
{
    struct plan_deployment *deployment = deploy(WITH_STATE);
    struct plan_replica *first = start_warm(deployment, 10), *second = start_warm(deployment, 10);
    struct plan_replica *quiet = start_warm(deploy(WITH_STATE), 10);

    (void)state;
    pass_time(2);
    assert_null(serve(second, 400));
    assert_ptr_equal(leak(first, 20), first);
    assert_null(step());
    assert_false(admission_is_open(second));
    assert_true(admission_is_open(quiet));
    pass_time(5);
    assert_true(admission_is_open(second));
}

static void a_leak_leaves_a_new_replica_the_room_that_its_first_request_will_take(void **state)
{
    struct plan_deployment *deployment = deploy(WITH_STATE);
    struct plan_replica *old = start(deployment, 10);

    (void)state;
    deployment->demand.waiting = 1;
    for (uint64_t mib = 200; mib < 600; mib += 10)
        assert_null(serve(old, mib));
    struct plan_replica *successor = start(deployment, 10);
    assert_null(step());
    while (admission_is_open(old))
        assert_null(serve(old, mib_of(old) + 10));
    assert_in_range(mib_of(old), 700, 780);
    assert_true(admission_is_open(successor));
}

static void only_as_many_constructors_run_as_have_room_and_always_one(void **state)
{
    struct plan_deployment *deployment = deploy(STATELESS);
    struct plan_replica *replicas[4];

    (void)state;
    plan_on_measured(deployment, 0, MIB(100));
    deployment->loading_extra_bytes = MIB(250);
    for (size_t i = 0; i < COUNT_OF(replicas); i++) {
        replicas[i] = plan_add_replica(deployment, 0, machine.now_ns);
        assert_true(admission_delays_load(replicas[i]));
    }
    assert_ptr_equal(admission_next_to_load(&machine.plan), replicas[0]);
    assert_ptr_equal(admission_next_to_load(&machine.plan), replicas[1]);
    assert_null(admission_next_to_load(&machine.plan));

    plan_on_awake(replicas[0], SECONDS(1), machine.now_ns);
    assert_ptr_equal(admission_next_to_load(&machine.plan), replicas[2]);
    assert_null(admission_next_to_load(&machine.plan));

    deployment->loading_extra_bytes = GIB(2);
    plan_on_awake(replicas[1], SECONDS(1), machine.now_ns);
    assert_null(admission_next_to_load(&machine.plan));
    plan_on_awake(replicas[2], SECONDS(1), machine.now_ns);
    assert_ptr_equal(admission_next_to_load(&machine.plan), replicas[3]);

    deployment->loading_extra_bytes = MIB(1);
    assert_false(admission_delays_load(plan_add_replica(deployment, 0, machine.now_ns)));
}

/* ---- Estimates ---- */

static void one_large_request_stops_no_replica_and_is_forgotten(void **state)
{
    struct plan_deployment *deployment = deploy(STATELESS);
    struct plan_replica *replica = start_warm(deployment, 10);

    (void)state;
    for (int i = 0; i < 3; i++)
        start_warm(deployment, 10);
    begin_request(replica, 600);
    assert_null(step());
    assert_int_equal(deployment->host_bytes, MIB(600));
    end_request(replica, 10);
    pass_time(5);
    assert_int_equal(deployment->host_bytes, MIB(10));

    /* No request has confirmed the lower estimate yet. */
    struct plan_replica *added = start(deployment, 10);
    assert_null(step());
    assert_false(admission_is_open(added));
    assert_null(serve(replica, 10));
    assert_true(admission_is_open(added));
}

static void the_estimate_is_the_newest_load_and_the_most_growth_short_of_a_leak(void **state)
{
    struct plan_deployment *deployment = deploy(WITH_STATE);
    struct plan_replica *first = start_warm(deployment, 200);

    (void)state;
    assert_null(serve(first, 250));
    plan_on_gone(start_warm(deployment, 20));
    assert_null(step());
    assert_int_equal(deployment->host_bytes, MIB(20 + 50));
    while (mib_of(first) < 700)
        assert_null(serve(first, mib_of(first) + 10));
    assert_in_range(deployment->host_bytes, MIB(70), MIB(100));
}

static void growth_is_remembered_with_no_replica_unless_it_allows_none(void **state)
{
    struct plan_deployment *deployment = deploy(STATELESS);
    struct plan_replica *replica = start(deployment, 10);

    (void)state;
    assert_null(serve(replica, 600));
    plan_on_gone(replica);
    pass_time(1000);
    assert_int_equal(deployment->host_bytes, MIB(600));

    deployment->wait = (struct plan_reason){WHY_NO_HOST_MEMORY, .lack = WHY_NO_HOST_MEMORY};
    assert_null(step());
    assert_int_equal(deployment->host_bytes, MIB(10));
}

static void room_to_grow_into_is_lent_to_a_deployment_with_no_replica(void **state)
{
    struct plan_deployment *holder = deploy(WITH_STATE), *starved = deploy(WITH_STATE);
    struct plan_replica *grown = start_warm(holder, 10);

    (void)state;
    start_warm(holder, 10);
    assert_null(serve(grown, 500));
    assert_int_equal(plan_free_host_bytes(&machine.plan), 0);

    starved->starved_since_ns = machine.now_ns;
    starved->wait = (struct plan_reason){WHY_NO_HOST_MEMORY, .lack = WHY_NO_HOST_MEMORY};
    assert_null(step());
    assert_int_equal(plan_free_host_bytes(&machine.plan), MIB(950 - 510));
}

static void a_gpu_estimate_falls_by_requests_and_later_each_time_it_was_wrong(void **state)
{
    struct plan_deployment *deployment = deploy(STATELESS);
    struct plan_replica *replica = start_warm(deployment, 10);
    static const uint64_t spans[] = {100, 150};

    (void)state;
    machine.gpu_bytes = GIB(1);
    for (size_t i = 0; i < COUNT_OF(spans); i++) {
        deployment->gpu_bytes = deployment->overflow_gpu_bytes = GIB(8);
        pass_time(1000);
        for (uint64_t served = 0; served < 150; served++) {
            assert_int_equal(deployment->gpu_bytes, served < spans[i] ? GIB(8) : GIB(1));
            serve(replica, 10);
        }
        assert_int_equal(deployment->overflow_gpu_bytes, GIB(1));
    }
}

/* ---- Properties ---- */

static uint64_t staying_mib(bool with_scratch)
{
    uint64_t bytes = 0;

    PLAN_EACH_REPLICA (replica, &machine.plan)
        if (replica->state != PLAN_STOPPING)
            bytes += with_scratch ? replica->host_bytes : replica->footprint.kept_bytes;
    return bytes / MIB(1);
}

/* Each of several apps keeps a steady size, takes scratch, or leaks, as the seed has it. */
static void live_one_day(void)
{
    struct plan_replica *replicas[5];
    uint64_t leak_mib[COUNT_OF(replicas)], kept_mib[COUNT_OF(replicas)];

    for (size_t i = 0; i < COUNT_OF(replicas); i++) {
        kept_mib[i] = 10 + check_below(150);
        leak_mib[i] = check_one_in(3) ? 1 + check_below(30) : 0;
        replicas[i] = start_warm(deploy(check_one_in(2)), kept_mib[i]);
    }
    for (int turn = 0; turn < 1000; turn++) {
        size_t i = check_below(COUNT_OF(replicas));
        machine.now_ns += check_one_in(20) ? SECONDS(3) : 0;
        if (!replicas[i] || !admission_is_open(replicas[i]))
            continue;
        if (replicas[i]->running)
            end_request(replicas[i], kept_mib[i] += leak_mib[i]);
        else
            begin_request(replicas[i], kept_mib[i] + (check_one_in(10) ? check_below(600) : 0));

        for (;;) {
            uint64_t all_before = staying_mib(true), kept_before = staying_mib(false);
            struct plan_replica *stopped = step();
            if (!stopped)
                break;
            for (i = 0; replicas[i] != stopped;)
                i++;
            assert_true(all_before >= 970);
            if (stopped->deployment->resources.keeps_state)
                assert_true(leak_mib[i] && kept_before >= 970);
            plan_on_gone(stopped);
            replicas[i] = NULL;
        }
        assert_true(staying_mib(false) <= 980);
    }
}

static void only_a_real_shortage_stops_a_replica_and_only_its_own_growth_loses_state(void **state)
{
    (void)state;
    for (int day = 0; day < 200; day++) {
        live_one_day();
        plan_fini(&machine.plan);
        empty_machine();
    }
}

#define ON_A_MACHINE(test) cmocka_unit_test_setup_teardown(test, make_machine, remove_machine)

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_A_MACHINE(data_that_fits_is_kept_however_fast_it_comes),
        ON_A_MACHINE(the_replica_that_is_growing_goes_and_not_a_larger_one_that_grew_before),
        ON_A_MACHINE(of_one_deployments_replicas_the_most_grown_goes),
        ON_A_MACHINE(a_leak_that_is_spread_over_many_replicas_ends_within_the_budget),
        ON_A_MACHINE(what_has_no_state_goes_before_a_replica_with_state),
        ON_A_MACHINE(state_is_not_lost_to_scratch_or_to_what_others_take),
        ON_A_MACHINE(a_stream_that_never_ends_does_not_hide_growth),
        ON_A_MACHINE(a_first_replica_that_proves_too_large_goes_and_not_its_neighbour),
        ON_A_MACHINE(max_memory_holds_before_the_first_scan),
        ON_A_MACHINE(the_oom_victim_is_the_replica_that_is_growing),
        ON_A_MACHINE(the_rest_join_once_one_has_shown_its_growth_if_they_fit),
        ON_A_MACHINE(a_growing_replica_is_paused_while_another_exits_but_not_for_ever),
        ON_A_MACHINE(a_leak_leaves_a_new_replica_the_room_that_its_first_request_will_take),
        ON_A_MACHINE(only_as_many_constructors_run_as_have_room_and_always_one),
        ON_A_MACHINE(one_large_request_stops_no_replica_and_is_forgotten),
        ON_A_MACHINE(the_estimate_is_the_newest_load_and_the_most_growth_short_of_a_leak),
        ON_A_MACHINE(growth_is_remembered_with_no_replica_unless_it_allows_none),
        ON_A_MACHINE(room_to_grow_into_is_lent_to_a_deployment_with_no_replica),
        ON_A_MACHINE(a_gpu_estimate_falls_by_requests_and_later_each_time_it_was_wrong),
        ON_A_MACHINE(only_a_real_shortage_stops_a_replica_and_only_its_own_growth_loses_state),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
