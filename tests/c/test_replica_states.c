/* The transitions of core/replica.h, and the rule for when a replica may take work. */
#include "check.h"
#include "core/replica.h"

static bool can_reach(enum replica_state from, enum replica_state to, enum replica_state avoided)
{
    unsigned reached = 1U << from;

    for (enum replica_state round = 0; round <= REPLICA_EXITED; round++)
        for (enum replica_state before = 0; before <= REPLICA_EXITED; before++)
            for (enum replica_state after = 0; after <= REPLICA_EXITED; after++)
                if (reached >> before & 1 && after != avoided && replica_can_enter(before, after))
                    reached |= 1U << after;
    return reached >> to & 1;
}

static void every_state_can_be_reached_and_can_end_in_an_exit(void **unused)
{
    (void)unused;
    for (enum replica_state state = 0; state <= REPLICA_EXITED; state++) {
        assert_true(can_reach(REPLICA_AWAITING_MEMORY, state, REPLICA_AWAITING_MEMORY));
        assert_int_equal(replica_can_enter(state, REPLICA_EXITED), state != REPLICA_EXITED);
        assert_false(replica_can_enter(state, state));
    }
}

static void a_replica_that_is_stopping_never_comes_back(void **unused)
{
    (void)unused;
    for (enum replica_state from = 0; from <= REPLICA_EXITED; from++) {
        for (enum replica_state to = 0; to <= REPLICA_EXITED; to++) {
            if (replica_plan_state(&(struct replica){.state = from}) == PLAN_STOPPING)
                assert_false(to < from && replica_can_enter(from, to));
        }
    }
}

static void no_step_of_a_start_a_park_or_a_wake_can_be_skipped(void **unused)
{
    (void)unused;
    assert_false(can_reach(REPLICA_AWAITING_MEMORY, REPLICA_LOADING, REPLICA_AWAITING_GPU));
    assert_false(can_reach(REPLICA_AWAITING_MEMORY, REPLICA_DRAINING, REPLICA_LOADING));
    assert_false(can_reach(REPLICA_AWAKE, REPLICA_PARKING, REPLICA_CLOSING));
    assert_false(can_reach(REPLICA_AWAKE, REPLICA_PARKED, REPLICA_PARKING));
    assert_false(can_reach(REPLICA_PARKED, REPLICA_AWAKE, REPLICA_RESTORING));
}

static void work_needs_admission_a_current_config_and_a_state_that_leads_to_serving(void **unused)
{
    (void)unused;
    for (enum replica_state state = 0; state <= REPLICA_EXITED; state++) {
        struct plan_replica planned = {.footprint.is_admitted = true};
        struct replica replica = {.state = state, .planned = &planned};

        assert_int_equal(replica_may_take_work(&replica),
                         replica_plan_state(&replica) == PLAN_STARTING || state == REPLICA_AWAKE ||
                             state == REPLICA_RESUMING);
        replica.has_stale_config = true;
        assert_false(replica_may_take_work(&replica));
        replica.has_stale_config = planned.footprint.is_admitted = false;
        assert_false(replica_may_take_work(&replica));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_state_can_be_reached_and_can_end_in_an_exit),
        cmocka_unit_test(a_replica_that_is_stopping_never_comes_back),
        cmocka_unit_test(no_step_of_a_start_a_park_or_a_wake_can_be_skipped),
        cmocka_unit_test(work_needs_admission_a_current_config_and_a_state_that_leads_to_serving),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
