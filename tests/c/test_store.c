#include "http/store.h"

#include "base/units.h"
#include "check.h"

static struct store store_with(uint64_t room_bytes, uint64_t disk_bytes, bool files_are_memory)
{
    struct store store = {0};

    store_set_room(&store, (struct store_room){room_bytes, disk_bytes, files_are_memory});
    return store;
}

/* Returns how many files of this size the account was given. */
static uint64_t fill(struct store *store, struct account *account, uint64_t size)
{
    uint64_t count = 0;

    for (; store_fits_new_file(store, account, (struct store_usage){0}, size); count++)
        store_change(store, account, (struct store_usage){0},
                     (struct store_usage){.file_bytes = size});
    return count;
}

static void an_account_gets_most_of_the_files_and_never_the_last(void **state)
{
    struct store store = store_with(MIB(3000), GIB(100), true);
    struct account first = {0}, second = {0}, third = {0};

    (void)state;
    assert_in_range(fill(&store, &first, MIB(10)), 70, 80);
    assert_in_range(fill(&store, &second, MIB(10)), 15, 20);
    assert_in_range(fill(&store, &third, MIB(10)), 3, 10);
    assert_in_range(store.files_in_memory_bytes, MIB(900), MIB(1100));

    /* Whatever the others hold, a deployment's only large body may pass the limit. */
    assert_true(
        store_fits_new_file(&store, &(struct account){0}, (struct store_usage){0}, MIB(500)));
}

static void files_on_a_disk_are_bounded_by_it_and_cost_no_memory(void **state)
{
    struct store large = store_with(MIB(500), GIB(100), false);
    struct store small = store_with(GIB(100), GIB(1), false);

    (void)state;
    assert_int_equal(fill(&large, NULL, MIB(64)), GIB(4) / MIB(64));
    assert_int_equal(fill(&small, NULL, MIB(64)), MIB(512) / MIB(64));
    assert_int_equal(large.files_in_memory_bytes, 0);

    store_set_room(&small,
                   (struct store_room){GIB(100), MIB(512), false}); /* Our files took the rest. */
    assert_int_equal(small.file_limit_bytes, MIB(512));
}

static void a_body_and_its_reply_may_pass_the_limit_if_they_are_alone(void **state)
{
    struct store store = store_with(GIB(3), GIB(100), true);
    struct store_usage body = {.file_bytes = GIB(1)};

    (void)state;
    assert_false(store_fits_new_file(&store, NULL, (struct store_usage){0}, GIB(3)));
    assert_true(store_fits_new_file(&store, NULL, (struct store_usage){0}, GIB(2)));
    store_change(&store, NULL, (struct store_usage){0}, body);
    assert_true(store_fits_new_file(&store, NULL, body, GIB(1)));
    assert_false(store_fits_new_file(&store, NULL, (struct store_usage){0}, GIB(1)));
    assert_true(store_fits_file_growth(&store, GIB(1)));
    assert_false(store_fits_file_growth(&store, GIB(2)));
}

static void replies_that_get_no_file_stay_in_memory(void **state)
{
    struct store store = store_with(GIB(8), MIB(1), false);
    struct account busy = {0}, quiet = {0};
    struct store_usage reply = {.unspooled_bytes = MIB(100)};

    (void)state;
    assert_int_equal(fill(&store, &busy, reply.unspooled_bytes), 0);
    while (store_fits_unspooled_reply(&store, &busy, reply.unspooled_bytes, true))
        store_change(&store, &busy, (struct store_usage){0}, reply);
    assert_in_range(store.held.unspooled_bytes, MIB(500), GIB(1));

    /* Replies that cannot be asked for again get more, and still leave room for a neighbour. */
    while (store_fits_unspooled_reply(&store, &busy, reply.unspooled_bytes, false))
        store_change(&store, &busy, (struct store_usage){0}, reply);
    assert_in_range(store.held.unspooled_bytes, GIB(4), GIB(5));
    assert_true(store_fits_unspooled_reply(&store, &quiet, GIB(1), true));
    assert_true(store_fits_memory(&store, &quiet, MIB(1)));
}

static void large_requests_leave_memory_for_small_ones_and_for_other_accounts(void **state)
{
    struct store store = store_with(GIB(1), GIB(100), false);
    struct account busy = {0}, quiet = {0};
    struct store_usage large = {.memory_bytes = KIB(60)};

    (void)state;
    while (store_fits_memory(&store, &busy, large.memory_bytes))
        store_change(&store, &busy, (struct store_usage){0}, large);
    assert_true(store_fits_memory(&store, &busy, STORE_SMALL_BYTES));
    assert_true(store_fits_memory(&store, &quiet, large.memory_bytes));

    while (store_fits_memory(&store, NULL, large.memory_bytes))
        store_change(&store, NULL, (struct store_usage){0}, large);
    assert_true(store_fits_memory(&store, &quiet, STORE_SMALL_BYTES));
    assert_in_range(store.held.memory_bytes, GIB(1) / 16, GIB(1) / 8);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_account_gets_most_of_the_files_and_never_the_last),
        cmocka_unit_test(files_on_a_disk_are_bounded_by_it_and_cost_no_memory),
        cmocka_unit_test(a_body_and_its_reply_may_pass_the_limit_if_they_are_alone),
        cmocka_unit_test(replies_that_get_no_file_stay_in_memory),
        cmocka_unit_test(large_requests_leave_memory_for_small_ones_and_for_other_accounts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
