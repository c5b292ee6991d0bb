#include "base/table.h"

#include "check.h"

enum { ITEMS = 300 };

static void an_id_finds_its_item_until_it_is_removed_and_never_again(void **state)
{
    struct item {
        uint64_t id, old_id;
    } items[ITEMS] = {0};
    struct table table = {0};

    (void)state;
    for (int step = 0; step < 50000; step++) {
        struct item *item = &items[check_below(ITEMS)], *other = &items[check_below(ITEMS)];
        if (item->id) {
            table_remove(&table, item->id);
            *item = (struct item){.old_id = item->id};
        } else {
            item->id = table_add(&table, item);
            assert_int_not_equal(item->id, 0);
        }
        assert_ptr_equal(table_find(&table, other->id), other->id ? other : NULL);
        assert_null(table_find(&table, other->old_id));
    }
    assert_in_range(table.count, 1, ITEMS);
    table_fini(&table);
}

static void an_id_that_was_never_given_finds_nothing(void **state)
{
    struct table table = {0};

    assert_null(table_find(&table, 1));
    uint64_t id = table_add(&table, state);
    assert_null(table_find(&table, 0));
    assert_null(table_find(&table, UINT64_MAX));
    for (int bit = 0; bit < 64; bit++)
        assert_null(table_find(&table, id ^ (uint64_t)1 << bit));
    table_fini(&table);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SEEDED_TEST(an_id_finds_its_item_until_it_is_removed_and_never_again),
        cmocka_unit_test(an_id_that_was_never_given_finds_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
