#include "policy/ledger.h"

#include "base/units.h"
#include "check.h"

enum { A, B, C, D, E, F, TENANTS };
enum { OTHER = TENANTS, SECOND_OTHER, CHILD_OF_A, PROCESSES };
enum { FIRST_PID = 100, HOST_OFFSET = 9000, RESERVED = 50, STEPS = 400, RUNS = 200 };

/* What the driver lists. */
enum listing { OUR_PIDS, HOST_PIDS, NO_SIZES, NO_LIST, LISTINGS };

/* One GPU: the truth about it, and a ledger that sees only samples. */
static struct world {
    enum listing listing;
    uint64_t held[PROCESSES];
    pid_t lives[PROCESSES]; /* Each has a new pid. */
    struct ledger ledger;
    struct ledger_account accounts[TENANTS];
    bool is_open[TENANTS];
} world;

static pid_t pid_of(int process)
{
    return FIRST_PID + process + PROCESSES * world.lives[process];
}

static void take_sample(bool follows_gap)
{
    struct ledger_process processes[PROCESSES];
    struct ledger_sample sample = {RESERVED, processes, 0, follows_gap};

    for (pid_t i = 0; i < PROCESSES; i++) {
        struct ledger_process process = {pid_of(i), pid_of(i == CHILD_OF_A ? A : i),
                                         world.listing == NO_SIZES ? 0 : world.held[i]};
        if (world.listing == HOST_PIDS)
            process = (struct ledger_process){process.pid + HOST_OFFSET, 0, process.bytes};
        sample.used_bytes += world.held[i];
        if (world.held[i] && world.listing != NO_LIST)
            processes[sample.count++] = process;
    }
    ledger_update(&world.ledger, &sample);
}

static void hold(int process, uint64_t bytes)
{
    world.held[process] = bytes;
    take_sample(false);
}

static void admit(int tenant)
{
    ledger_open(&world.ledger, &world.accounts[tenant], pid_of(tenant));
    world.is_open[tenant] = true;
}

static void enter(int tenant, enum ledger_phase phase)
{
    ledger_enter(&world.ledger, &world.accounts[tenant], phase);
}

static void dismiss(int tenant)
{
    ledger_close(&world.ledger, &world.accounts[tenant]);
    world.is_open[tenant] = false;
    world.lives[tenant]++;
}

static bool is_vacated(int tenant)
{
    return ledger_is_vacated(&world.ledger, &world.accounts[tenant]);
}

static void start(int tenant, uint64_t bytes)
{
    admit(tenant);
    hold(tenant, bytes);
    enter(tenant, LEDGER_RUNNING);
}

static void park(int tenant)
{
    enter(tenant, LEDGER_PARKING);
    hold(tenant, 0);
    assert_true(is_vacated(tenant));
    enter(tenant, LEDGER_PARKED);
}

static int end_world(void **state)
{
    (void)state;
    for (int i = 0; i < TENANTS; i++)
        if (world.is_open[i])
            dismiss(i);
    if (world.ledger.samples)
        ledger_fini(&world.ledger);
    world = (struct world){0};
    return 0;
}

static void begin_world(enum listing listing)
{
    end_world(NULL);
    world.listing = listing;
    ledger_init(&world.ledger);
    take_sample(false);
}

#define ASSERT_HOLDS(tenant, expected) assert_int_equal(world.accounts[tenant].bytes, expected)
#define ASSERT_FOREIGN(expected) assert_int_equal(world.ledger.foreign_bytes, RESERVED + (expected))

/* ---- Stories ---- */

static void a_life_beside_other_programs_is_followed_whatever_is_listed(void **state)
{
    (void)state;
    for (enum listing listing = 0; listing < LISTINGS; listing++) {
        begin_world(listing);
        hold(OTHER, 700);
        start(A, 1000);
        hold(SECOND_OTHER, 300);
        hold(OTHER, 0);
        ASSERT_HOLDS(A, 1000);
        ASSERT_FOREIGN(300);

        park(A);
        assert_int_equal(world.accounts[A].held_bytes, 1000);
        start(B, 2000);
        enter(A, LEDGER_WAKING);
        assert_int_equal(ledger_awaited_bytes(&world.ledger), 1000);
        hold(A, 1000);
        ASSERT_FOREIGN(300);
        enter(A, LEDGER_RUNNING);
        ASSERT_HOLDS(A, 1000);
        ASSERT_HOLDS(B, 2000);

        enter(A, LEDGER_LEAVING);
        take_sample(false);
        assert_false(is_vacated(A));
        hold(A, 0);
        assert_true(is_vacated(A));
        dismiss(A);
        ASSERT_FOREIGN(300);
    }
}

static void a_child_counts_with_its_tenant(void **state)
{
    (void)state;
    for (enum listing listing = OUR_PIDS; listing <= NO_SIZES; listing++) {
        begin_world(listing);
        admit(A);
        hold(A, 1000);
        assert_false(ledger_has_children(&world.ledger, &world.accounts[A]));
        hold(CHILD_OF_A, 400);
        ASSERT_HOLDS(A, 1400);
        ASSERT_FOREIGN(0);
        assert_true(ledger_has_children(&world.ledger, &world.accounts[A]));
    }
}

static void strangers_that_start_together_are_charged_the_larger_until_one_parks(void **state)
{
    (void)state;
    begin_world(HOST_PIDS);
    admit(A);
    admit(B);
    hold(A, 1000);
    hold(B, 3000);
    enter(A, LEDGER_RUNNING);
    enter(B, LEDGER_RUNNING);
    ASSERT_HOLDS(A, 3000);
    ASSERT_HOLDS(B, 3000);
    ASSERT_FOREIGN(0);
    assert_false(ledger_has_children(&world.ledger, &world.accounts[A]));

    park(A);
    assert_int_equal(world.accounts[A].held_bytes, 1000);
    enter(A, LEDGER_WAKING);
    hold(A, 1000);
    enter(A, LEDGER_RUNNING);
    ASSERT_HOLDS(A, 1000);
    ASSERT_HOLDS(B, 3000);
}

static void blind_replicas_that_start_together_end_up_alike(void **state)
{
    (void)state;
    begin_world(NO_LIST);
    start(C, 500);
    admit(A);
    admit(B);
    hold(A, 1800);
    enter(A, LEDGER_RUNNING);
    hold(B, 1800);
    enter(B, LEDGER_RUNNING);
    ASSERT_HOLDS(A, 1800);
    ASSERT_HOLDS(B, 1800);
    ASSERT_HOLDS(C, 500);
}

static void a_tenant_that_loads_on_its_first_request_is_charged_then(void **state)
{
    (void)state;
    for (enum listing listing = 0; listing < LISTINGS; listing++) {
        begin_world(listing);
        start(A, 0);
        hold(A, 1000);
        ASSERT_HOLDS(A, 1000);
        ASSERT_FOREIGN(0);
    }
}

static void a_program_that_came_while_no_one_watched_is_foreign(void **state)
{
    (void)state;
    for (enum listing listing = 0; listing < LISTINGS; listing++) {
        begin_world(listing);
        world.held[OTHER] = 5000;
        admit(A);
        take_sample(true);
        hold(A, 1000);
        enter(A, LEDGER_RUNNING);
        ASSERT_HOLDS(A, 1000);
        ASSERT_FOREIGN(5000);
    }
}

static void a_tenant_whose_memory_goes_before_its_exit_is_not_given_a_strangers(void **state)
{
    (void)state;
    begin_world(HOST_PIDS);
    admit(A);
    hold(OTHER, 2500);
    hold(A, 1000);
    enter(A, LEDGER_RUNNING);

    ledger_expect_exit(&world.accounts[A]);
    hold(A, 0);
    assert_true(ledger_is_guess(&world.ledger, &world.accounts[A]));
    enter(A, LEDGER_LEAVING);
    take_sample(false);
    assert_true(is_vacated(A));
    assert_int_equal(ledger_revised_bytes(&world.accounts[A]), 1000);
}

static void a_template_that_becomes_a_tenant_brings_its_memory(void **state)
{
    (void)state;
    begin_world(OUR_PIDS);
    hold(A, 300);
    ASSERT_FOREIGN(300);
    admit(A);
    ASSERT_HOLDS(A, 300);
    ASSERT_FOREIGN(0);

    begin_world(HOST_PIDS);
    hold(OTHER, 200);
    hold(A, 300);
    start(A, 1000);
    ASSERT_HOLDS(A, 1000);
    ASSERT_FOREIGN(200);
}

static void a_wake_needs_what_the_checkpoint_freed_even_if_that_seemed_foreign(void **state)
{
    (void)state;
    for (enum listing listing = 0; listing < LISTINGS; listing++) {
        begin_world(listing);
        hold(A, 1000);
        start(A, 1000);
        assert_int_equal(world.accounts[A].bytes + world.ledger.foreign_bytes, RESERVED + 1000);
        park(A);
        assert_int_equal(world.accounts[A].held_bytes, 1000);
        ASSERT_FOREIGN(0);
    }
}

/* ---- Seeded lives ---- */

/* Moves a tenant one step through its life, sampling only where gpus.c is sure to. */
static void step_tenant(int tenant, uint64_t *size)
{
    uint64_t *held = &world.held[tenant];

    if (!world.is_open[tenant]) {
        *size = 300 + check_below(3000);
        admit(tenant);
        return;
    }
    enum ledger_phase phase = world.accounts[tenant].phase;
    bool is_coming = phase == LEDGER_STARTING || phase == LEDGER_WAKING;
    bool is_going = phase == LEDGER_PARKING || phase == LEDGER_LEAVING;

    if (is_coming && *held < *size) {
        *held = *held || check_one_in(2) ? *size : 300;
        return;
    }
    if (is_going && *held) {
        *held = 0;
        return;
    }
    take_sample(false);
    if (is_coming)
        enter(tenant, LEDGER_RUNNING);
    else if (phase == LEDGER_RUNNING)
        enter(tenant, check_one_in(3) ? LEDGER_LEAVING : LEDGER_PARKING);
    else if (phase == LEDGER_PARKED)
        enter(tenant, check_one_in(4) ? LEDGER_LEAVING : LEDGER_WAKING);
    else if (phase == LEDGER_PARKING)
        enter(tenant, LEDGER_PARKED);
    else
        dismiss(tenant);
}

static void check_books(const uint64_t *sizes)
{
    uint64_t others = RESERVED + world.held[OTHER] + world.held[SECOND_OTHER];
    uint64_t used = others, charged = world.ledger.foreign_bytes;
    bool is_any_parking = false;

    for (int i = 0; i < TENANTS; i++) {
        const struct ledger_account *account = &world.accounts[i];
        bool is_parked = account->phase == LEDGER_PARKED;
        uint64_t figure = is_parked ? account->held_bytes : account->bytes;
        uint64_t truth = is_parked ? sizes[i] : world.held[i];

        if (!world.is_open[i])
            continue;
        used += world.held[i];
        charged += account->bytes;
        is_any_parking |= account->phase == LEDGER_PARKING;
        if (world.listing == OUR_PIDS)
            assert_int_equal(figure, truth);
        if (world.listing == HOST_PIDS)
            assert_in_range(figure, truth, UINT64_MAX);
        if (world.listing != NO_LIST && world.listing != NO_SIZES && !world.held[i] &&
            account->phase == LEDGER_PARKING)
            assert_true(is_vacated(i));
    }
    assert_in_range(charged, used, UINT64_MAX);
    if (world.listing != HOST_PIDS && !is_any_parking)
        assert_int_equal(charged, used);
    if (world.listing == OUR_PIDS)
        assert_int_equal(world.ledger.foreign_bytes, others);
    if (world.listing == HOST_PIDS)
        assert_in_range(world.ledger.foreign_bytes, RESERVED, others);
    assert_in_range(world.ledger.foreign_bytes, 0, used);
}

static void no_byte_goes_uncounted_and_no_listed_tenant_is_undercharged(void **state)
{
    (void)state;
    for (unsigned run = 0; run < RUNS; run++) {
        uint64_t sizes[TENANTS] = {0};
        size_t tenants = 1 + check_below(TENANTS);
        bool has_others = check_one_in(2);

        begin_world(run % LISTINGS);
        for (unsigned step = 0; step < STEPS; step++) {
            int tenant = (int)check_below(tenants), other = OTHER + (int)check_below(2);

            if (has_others && check_one_in(10)) {
                world.held[other] = world.held[other] ? 0 : 1 + check_below(4000);
                world.lives[other]++;
            }
            step_tenant(tenant, &sizes[tenant]);
            if (check_one_in(2)) {
                take_sample(false);
                check_books(sizes);
            }
        }

        for (int i = 0; i < TENANTS; i++) {
            world.held[i] = 0;
            if (world.is_open[i])
                dismiss(i);
        }
        take_sample(false);
        ASSERT_FOREIGN(world.held[OTHER] + world.held[SECOND_OTHER]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_life_beside_other_programs_is_followed_whatever_is_listed),
        cmocka_unit_test(a_child_counts_with_its_tenant),
        cmocka_unit_test(strangers_that_start_together_are_charged_the_larger_until_one_parks),
        cmocka_unit_test(blind_replicas_that_start_together_end_up_alike),
        cmocka_unit_test(a_tenant_that_loads_on_its_first_request_is_charged_then),
        cmocka_unit_test(a_program_that_came_while_no_one_watched_is_foreign),
        cmocka_unit_test(a_tenant_whose_memory_goes_before_its_exit_is_not_given_a_strangers),
        cmocka_unit_test(a_template_that_becomes_a_tenant_brings_its_memory),
        cmocka_unit_test(a_wake_needs_what_the_checkpoint_freed_even_if_that_seemed_foreign),
        SEEDED_TEST(no_byte_goes_uncounted_and_no_listed_tenant_is_undercharged),
    };
    return cmocka_run_group_tests(tests, NULL, end_world);
}
