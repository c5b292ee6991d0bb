#include "base/units.h"
#include "check.h"
#include "policy/pressure.h"

#include <stdlib.h>

struct machine {
    struct plan plan;
    struct plan_deployment *deployment;
    uint64_t now_ns;
};

static int make_machine(void **state)
{
    static struct machine machine;

    plan_init(&machine.plan);
    machine.plan.host_budget_bytes = MIB(1000);
    machine.now_ns = 0;
    machine.deployment = plan_add_deployment(
        &machine.plan, "a", &(struct plan_needs){.scaling = {.max_replicas = 10}}, 0);
    *state = &machine;
    return 0;
}

static int remove_machine(void **state)
{
    plan_fini(&((struct machine *)*state)->plan);
    return 0;
}

static void look(struct machine *machine, struct plan_replica *replica, uint64_t bytes)
{
    replica->host_bytes = bytes;
    footprint_observe(&replica->footprint, bytes, machine->now_ns);
    machine->deployment->is_warm |= replica->footprint.is_warm;
    plan_note_measured(machine->deployment, 0, replica->footprint.normal_bytes);
}

static struct plan_replica *start(struct machine *machine, uint64_t bytes)
{
    struct plan_replica *replica = plan_add_replica(machine->deployment, 0, machine->now_ns);

    plan_note_awake(replica, 0, machine->now_ns);
    look(machine, replica, bytes);
    return replica;
}

static void serve(struct machine *machine, struct plan_replica *replica, uint64_t bytes)
{
    replica->footprint.started++;
    replica->footprint.answered++;
    replica->used_ns = machine->now_ns += SECONDS(1);
    look(machine, replica, bytes);
}

/* Carries out one step, and returns the replica that it stops, if any. */
static struct plan_replica *step(struct machine *machine)
{
    struct pressure_step step =
        pressure_next(&machine->plan, (struct pressure_others){0}, machine->now_ns);

    if (step.replica)
        plan_note_stopping(step.replica, machine->now_ns);
    free(step.reason);
    return step.replica;
}

static void the_rest_join_once_one_has_shown_its_growth_if_they_fit(void **state)
{
    struct plan_replica *first = start(*state, MIB(10)), *second = start(*state, MIB(10));
    struct plan_replica *third = start(*state, MIB(10));

    assert_null(step(*state));
    assert_true(first->footprint.is_admitted);
    assert_false(second->footprint.is_admitted);

    serve(*state, first, MIB(400));
    assert_ptr_equal(step(*state), third);
    assert_null(step(*state));
    assert_true(second->footprint.is_admitted);
}

static void an_idle_replica_goes_before_one_that_leaks(void **state)
{
    struct plan_replica *idle = start(*state, MIB(100)), *leaky = start(*state, MIB(100));
    struct plan_replica *stopped[2] = {0};
    uint64_t bytes = MIB(100);

    for (size_t i = 0; i < COUNT_OF(stopped); i++) {
        while (!(stopped[i] = step(*state))) {
            serve(*state, leaky, bytes += MIB(20));
            assert_true(bytes + (i ? 0 : idle->host_bytes) < MIB(1000));
        }
    }
    assert_ptr_equal(stopped[0], idle);
    assert_ptr_equal(stopped[1], leaky);
}

static void growth_is_forgotten_only_if_not_even_one_would_fit(void **state)
{
    struct machine *machine = *state;
    struct plan_replica *replica = start(machine, MIB(10));

    serve(machine, replica, MIB(900));
    pressure_forget_growth(machine->deployment, MIB(10), 0);
    assert_int_equal(machine->deployment->host_bytes, MIB(900));
    assert_null(step(machine));

    serve(machine, replica, MIB(1100));
    pressure_forget_growth(machine->deployment, MIB(10), 0);
    assert_int_equal(machine->deployment->host_bytes, MIB(10));
    assert_ptr_equal(step(machine), replica);
}

static void only_as_many_constructors_run_as_have_room_and_always_one(void **state)
{
    struct machine *machine = *state;
    struct plan_replica *replicas[4];

    plan_note_measured(machine->deployment, 0, MIB(100));
    machine->deployment->loading_extra_bytes = MIB(250);
    for (size_t i = 0; i < COUNT_OF(replicas); i++) {
        replicas[i] = plan_add_replica(machine->deployment, 0, machine->now_ns);
        assert_true(pressure_delays_load(replicas[i]));
    }
    assert_ptr_equal(pressure_next_to_load(&machine->plan), replicas[0]);
    assert_ptr_equal(pressure_next_to_load(&machine->plan), replicas[1]);
    assert_null(pressure_next_to_load(&machine->plan));

    plan_note_awake(replicas[0], SECONDS(1), machine->now_ns += SECONDS(1));
    assert_ptr_equal(pressure_next_to_load(&machine->plan), replicas[2]);
    assert_null(pressure_next_to_load(&machine->plan));

    machine->deployment->loading_extra_bytes = GIB(2);
    plan_note_awake(replicas[1], SECONDS(1), machine->now_ns);
    assert_null(pressure_next_to_load(&machine->plan));
    plan_note_awake(replicas[2], SECONDS(1), machine->now_ns += SECONDS(1));
    assert_ptr_equal(pressure_next_to_load(&machine->plan), replicas[3]);
}

static void a_light_constructor_does_not_wait(void **state)
{
    struct machine *machine = *state;

    machine->deployment->loading_extra_bytes = MIB(1);
    assert_false(pressure_delays_load(plan_add_replica(machine->deployment, 0, 0)));
    assert_null(pressure_next_to_load(&machine->plan));
}

static void a_replica_that_is_still_loading_has_leaked_nothing(void **state)
{
    struct machine *machine = *state;
    struct plan_replica *grown = start(machine, MIB(100));
    struct plan_replica *loading = plan_add_replica(machine->deployment, 0, machine->now_ns);

    serve(machine, grown, MIB(1100));
    pressure_forget_growth(machine->deployment, MIB(100), 0);
    look(machine, loading, MIB(100));
    assert_int_equal(footprint_leaked_bytes(&grown->footprint), MIB(1000));
    assert_int_equal(footprint_leaked_bytes(&loading->footprint), 0);
}

#define ON_A_MACHINE(test) cmocka_unit_test_setup_teardown(test, make_machine, remove_machine)

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_A_MACHINE(the_rest_join_once_one_has_shown_its_growth_if_they_fit),
        ON_A_MACHINE(an_idle_replica_goes_before_one_that_leaks),
        ON_A_MACHINE(growth_is_forgotten_only_if_not_even_one_would_fit),
        ON_A_MACHINE(only_as_many_constructors_run_as_have_room_and_always_one),
        ON_A_MACHINE(a_light_constructor_does_not_wait),
        ON_A_MACHINE(a_replica_that_is_still_loading_has_leaked_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
