#include "policy/queue/batch.h"

#include "base/units.h"
#include "check.h"

#include <math.h>
#include <stdlib.h>

enum { CALLS_MAX = 512 };

struct rig {
    struct batcher batcher;
    uint64_t now_ns, next_id;
    uint64_t ids[CALLS_MAX]; /* The ids of the last batch. */
    struct batch_size size;
};

static struct rig rig_with(uint32_t rows_max, uint64_t wait_ns)
{
    return (struct rig){.batcher.limits = {rows_max, 1, wait_ns}, .now_ns = SECONDS(1)};
}

static uint64_t add(struct rig *rig, struct batch_call call)
{
    call.id = rig->next_id++;
    call.rows += !call.rows;
    call.arrived_ns = rig->now_ns;
    batch_add(&rig->batcher, call);
    return call.id;
}

static void add_plain(struct rig *rig, unsigned count)
{
    while (count--)
        add(rig, (struct batch_call){0});
}

static bool is_due(struct rig *rig)
{
    return batch_due_ns(&rig->batcher, rig->now_ns) <= rig->now_ns;
}

static uint32_t start(struct rig *rig)
{
    size_t count = batch_choose(&rig->batcher, rig->ids);
    rig->size = batch_start(&rig->batcher, rig->ids, count, rig->now_ns);
    return rig->size.calls;
}

static void finish(struct rig *rig, enum batch_outcome outcome, uint64_t took_ns)
{
    rig->now_ns += took_ns;
    batch_finish(&rig->batcher, (struct batch_end){rig->size, outcome, took_ns}, rig->now_ns);
}

static uint32_t run(struct rig *rig, uint64_t fixed_ns, uint64_t unit_ns)
{
    uint32_t count = start(rig);
    finish(rig, BATCH_SUCCEEDED, fixed_ns + unit_ns * rig->size.work);
    return count;
}

static void measure_costs(struct rig *rig, uint64_t fixed_ns, uint64_t unit_ns)
{
    for (unsigned count = 1; count <= 8; count *= 2) {
        add_plain(rig, count);
        assert_int_equal(run(rig, fixed_ns, unit_ns), count);
    }
}

static void a_partial_batch_leaves_when_its_oldest_has_waited_as_asked(void **state)
{
    struct rig rig = rig_with(8, MS(5));

    (void)state;
    assert_int_equal(batch_due_ns(&rig.batcher, rig.now_ns), NEVER);
    add_plain(&rig, 1);
    rig.now_ns += MS(5) - 1;
    add_plain(&rig, 2);
    assert_false(is_due(&rig));
    rig.now_ns++;
    assert_true(is_due(&rig));
    assert_int_equal(start(&rig), 3);
    batch_fini(&rig.batcher);
}

static void a_full_batch_leaves_at_once_unless_too_many_run(void **state)
{
    struct rig rig = rig_with(2, NEVER);

    (void)state;
    rig.batcher.limits.concurrency = 2;
    add_plain(&rig, 6);
    for (int i = 0; i < 2; i++) {
        assert_true(is_due(&rig));
        assert_int_equal(start(&rig), 2);
    }
    assert_false(is_due(&rig));
    finish(&rig, BATCH_FAILED, 1);
    assert_true(is_due(&rig));
    batch_fini(&rig.batcher);
}

static void a_lone_caller_never_waits(void **state)
{
    struct rig rig = rig_with(8, BATCH_WAIT_IF_IT_PAYS);

    (void)state;
    for (int i = 0; i < 20; i++) {
        add_plain(&rig, 1);
        assert_true(is_due(&rig));
        run(&rig, MS(100), MS(1));
    }
    measure_costs(&rig, MS(100), MS(1));
    rig.now_ns += MS(50); /* The callers have not come back. */
    add_plain(&rig, 1);
    assert_true(is_due(&rig));
    batch_fini(&rig.batcher);
}

static void callers_who_come_straight_back_end_up_in_one_batch(void **state)
{
    struct rig rig = rig_with(32, BATCH_WAIT_IF_IT_PAYS);
    unsigned away = 16;

    (void)state;
    for (int round = 0; round < 50; round++) {
        for (; !is_due(&rig); rig.now_ns += MS(1))
            if (away) {
                away--;
                add_plain(&rig, 1);
            }
        unsigned count = start(&rig);
        add_plain(&rig, away);
        finish(&rig, BATCH_SUCCEEDED, MS(100 + count));
        away = count;
        assert_int_equal(count, round ? 16 : 1);
    }
    batch_fini(&rig.batcher);
}

static void no_one_waits_where_a_batch_saves_nothing(void **state)
{
    struct rig rig = rig_with(32, BATCH_WAIT_IF_IT_PAYS);

    (void)state;
    measure_costs(&rig, 0, MS(10));
    add_plain(&rig, 1);
    rig.now_ns += 10;
    assert_true(is_due(&rig));
    batch_fini(&rig.batcher);
}

static void lingering_that_brings_no_call_becomes_rare(void **state)
{
    struct rig rig = rig_with(32, BATCH_WAIT_IF_IT_PAYS);
    unsigned waits = 0;

    (void)state;
    measure_costs(&rig, MS(80), MS(1));
    add_plain(&rig, 2);
    for (int round = 0; round < 200; round++) {
        uint64_t due_ns = units_max(batch_due_ns(&rig.batcher, rig.now_ns), rig.now_ns);
        assert_true(due_ns - rig.now_ns <= MS(11));
        waits += due_ns > rig.now_ns;
        rig.now_ns = due_ns;
        start(&rig);
        add_plain(&rig, 2);
        finish(&rig, BATCH_SUCCEEDED, MS(82));
    }
    assert_in_range(waits, 5, 15);
    batch_fini(&rig.batcher);
}

static void lengths_are_mixed_only_while_padding_is_cheaper_than_another_batch(void **state)
{
    static const uint32_t lengths[] = {10, 500, 12, 480, 11};

    (void)state;
    for (int padding_is_cheap = 0; padding_is_cheap < 2; padding_is_cheap++) {
        struct rig rig = rig_with(8, 0);
        measure_costs(&rig, MS(10), padding_is_cheap ? 1000 : MS(1));
        for (size_t i = 0; i < COUNT_OF(lengths); i++)
            add(&rig, (struct batch_call){.length = lengths[i]});
        assert_int_equal(start(&rig), padding_is_cheap ? 5 : 3);
        assert_int_equal(rig.size.work, padding_is_cheap ? 5 * 500 : 3 * 12);
        batch_fini(&rig.batcher);
    }
}

/* Returns the throughput for 64 clients, relative to a loop that sorts and batches 64 texts. */
static double keep_up_with_a_sorting_loop(uint64_t fixed_ns, uint64_t unit_ns)
{
    enum { CLIENTS = 64, SHORTEST = 25, SPAN = 175 };
    struct rig rig = rig_with(32, 0);
    uint64_t answered = 0, began_ns = 0;
    double loop_ns = INFINITY;

    for (int round = 0; round < 400; round++) {
        while (rig.batcher.waiting_count < (round ? CLIENTS / 2 : 1))
            add(&rig, (struct batch_call){.length = SHORTEST + check_below(SPAN)});
        uint32_t count = start(&rig);
        while (rig.batcher.waiting_count + count < CLIENTS) /* Too late for this batch. */
            add(&rig, (struct batch_call){.length = SHORTEST + check_below(SPAN)});
        uint64_t took_ns = (fixed_ns + unit_ns * rig.size.work) * (85 + check_below(31)) / 100;
        finish(&rig, BATCH_SUCCEEDED, round ? took_ns : SECONDS(1));
        answered += round > 20 ? count : 0;
        began_ns = round > 20 ? began_ns : rig.now_ns;
    }
    for (unsigned size = 8; size <= 32; size *= 2) {
        unsigned padded = SHORTEST + SPAN * (CLIENTS + size) / CLIENTS / 2;
        loop_ns = fmin(loop_ns, (double)fixed_ns / size + (double)unit_ns * padded);
    }
    batch_fini(&rig.batcher);
    return loop_ns * (double)answered / (double)(rig.now_ns - began_ns);
}

static void steady_traffic_after_a_cold_start_is_batched_nearly_as_well_as_by_hand(void **state)
{
    (void)state;
    assert_true(keep_up_with_a_sorting_loop(MS(12), 47000) >
                0.9); /* Work costs time, as on a CPU. */
    assert_true(keep_up_with_a_sorting_loop(MS(10), 100) >
                0.9); /* Here a larger batch takes no longer. */
}

static void batches_shrink_when_memory_runs_out_and_grow_back_slowly(void **state)
{
    struct rig rig = rig_with(16, 0);
    unsigned rounds = 0;

    (void)state;
    add_plain(&rig, 32);
    start(&rig);
    finish(&rig, BATCH_RAN_OUT_OF_MEMORY, 1);
    assert_int_equal(run(&rig, 1, 1), 8);
    do {
        add_plain(&rig, 16 - (unsigned)rig.batcher.waiting_count);
    } while (run(&rig, 1, 1) < 16 && ++rounds < 1000);
    assert_in_range(rounds, 30, 32);

    /* With few requests there are few successes, so time ends the limit too. */
    add_plain(&rig, 16);
    start(&rig);
    finish(&rig, BATCH_RAN_OUT_OF_MEMORY, 1);
    rig.now_ns += SECONDS(29);
    add_plain(&rig, 16);
    assert_int_equal(run(&rig, 1, 1), 8);
    rig.now_ns += SECONDS(1);
    add_plain(&rig, 8);
    assert_int_equal(run(&rig, 1, 1), 16);
    batch_fini(&rig.batcher);
}

static void check_batch(struct rig *rig, const struct batch_call *calls, bool *has_left)
{
    uint64_t oldest = 0, rows = 0;

    while (has_left[oldest])
        oldest++;
    uint32_t count = start(rig);
    assert_int_equal(rig->ids[0], oldest);
    for (uint32_t i = 0; i < count; i++) {
        uint64_t id = rig->ids[i];
        assert_false(has_left[id]);
        assert_true(!i || id > rig->ids[i - 1]);
        assert_int_equal(calls[id].group, calls[oldest].group);
        has_left[id] = true;
        rows += calls[id].rows;
    }
    assert_true(count == 1 || rows <= rig->batcher.limits.rows_max);
}

static void every_call_leaves_once_within_the_limits_and_the_oldest_first(void **state)
{
    (void)state;
    for (int round = 0; round < 200; round++) {
        struct rig rig =
            rig_with(1 + check_below(12), check_one_in(2) ? BATCH_WAIT_IF_IT_PAYS : MS(3));
        struct batch_call calls[CALLS_MAX];
        bool has_left[CALLS_MAX] = {0};

        while (rig.next_id < CALLS_MAX || rig.batcher.waiting_count) {
            for (uint32_t count = check_below(3); count-- && rig.next_id < CALLS_MAX;) {
                calls[rig.next_id] = (struct batch_call){
                    .group = check_below(3), .rows = 1 + check_below(4), .length = check_below(99)};
                add(&rig, calls[rig.next_id]);
            }
            if (rig.next_id && check_one_in(8)) {
                uint64_t id = check_below(rig.next_id);
                batch_cancel(&rig.batcher, id);
                has_left[id] = true;
            }
            rig.now_ns += MS(check_below(3));
            if (rig.batcher.running && check_one_in(2))
                finish(&rig, (enum batch_outcome)check_below(3), MS(check_below(50)));
            else if (is_due(&rig))
                check_batch(&rig, calls, has_left);
            else if (rig.batcher.waiting_count && !rig.batcher.running)
                assert_true(batch_due_ns(&rig.batcher, rig.now_ns) <= rig.now_ns + MS(25));
        }
        for (size_t id = 0; id < CALLS_MAX; id++)
            assert_true(has_left[id]);
        assert_int_equal(rig.batcher.waiting_rows, 0);
        batch_fini(&rig.batcher);
    }
}

static void padding_may_cost_as_much_as_a_batch_and_no_more(void **state)
{
    (void)state;
    for (uint32_t longer = 19; longer <= 21; longer += 2) {
        struct rig rig = rig_with(8, 0);
        measure_costs(&rig, MS(10), MS(1));
        add(&rig, (struct batch_call){.length = 10});
        add(&rig, (struct batch_call){.length = longer});
        assert_int_equal(start(&rig), longer < 20 ? 2 : 1);
        batch_fini(&rig.batcher);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_partial_batch_leaves_when_its_oldest_has_waited_as_asked),
        cmocka_unit_test(a_full_batch_leaves_at_once_unless_too_many_run),
        cmocka_unit_test(a_lone_caller_never_waits),
        cmocka_unit_test(callers_who_come_straight_back_end_up_in_one_batch),
        cmocka_unit_test(no_one_waits_where_a_batch_saves_nothing),
        cmocka_unit_test(lingering_that_brings_no_call_becomes_rare),
        cmocka_unit_test(lengths_are_mixed_only_while_padding_is_cheaper_than_another_batch),
        SEEDED_TEST(steady_traffic_after_a_cold_start_is_batched_nearly_as_well_as_by_hand),
        cmocka_unit_test(batches_shrink_when_memory_runs_out_and_grow_back_slowly),
        SEEDED_TEST(every_call_leaves_once_within_the_limits_and_the_oldest_first),
        cmocka_unit_test(padding_may_cost_as_much_as_a_batch_and_no_more),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
