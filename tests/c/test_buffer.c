#include "base/buffer.h"

#include "check.h"

static void bytes_leave_in_the_order_that_they_came(void **state)
{
    struct buffer buffer = {0};
    size_t added = 0, consumed = 0;

    (void)state;
    for (int step = 0; step < 5000; step++) {
        char piece[700];
        size_t size = check_below(sizeof piece);
        for (size_t i = 0; i < size; i++)
            piece[i] = (char)(added++ % 127);
        if (check_one_in(2)) {
            buffer_add(&buffer, (struct bytes){piece, size});
        } else {
            memcpy(buffer_reserve(&buffer, sizeof piece), piece, size);
            buffer.end += size;
        }

        struct bytes held = buffer_bytes(&buffer);
        assert_int_equal(held.size, added - consumed);
        size = check_below(held.size + 1);
        for (size_t i = 0; i < size; i++)
            assert_int_equal(held.data[i], consumed++ % 127);
        buffer_consume(&buffer, size);
    }
    buffer_fini(&buffer);
}

static void a_buffer_that_is_never_quite_empty_does_not_grow(void **state)
{
    struct buffer buffer = {0};

    (void)state;
    buffer_add(&buffer, BYTES("x"));
    for (int i = 0; i < 10000; i++) {
        buffer_add(&buffer, BYTES("0123456789"));
        buffer_consume(&buffer, 10);
    }
    assert_in_range(buffer.capacity, 11, 1024);
    buffer_fini(&buffer);
}

static void clearing_gives_back_a_large_allocation(void **state)
{
    struct buffer buffer = {0};

    (void)state;
    buffer_reserve(&buffer, 1 << 20);
    buffer_clear(&buffer);
    assert_int_equal(buffer.capacity, 0);
}

static void numbers_are_written_in_full(void **state)
{
    struct buffer buffer = {0};

    (void)state;
    buffer_add_decimal(&buffer, 0);
    buffer_add(&buffer, BYTES(" "));
    buffer_add_decimal(&buffer, UINT64_MAX);
    buffer_add(&buffer, BYTES(" "));
    buffer_add_ms(&buffer, 999);
    buffer_add(&buffer, BYTES(" "));
    buffer_add_ms(&buffer, 12034999);
    ASSERT_BYTES(buffer_bytes(&buffer), BYTES("0 18446744073709551615 0.000 12.034"));
    buffer_fini(&buffer);
}

static void escaping_leaves_no_quote_or_control_character(void **state)
{
    struct buffer buffer = {0};

    (void)state;
    buffer_add_escaped(&buffer, BYTES("\"é\\\n\0\x1b\x7f\xc2\x9b."));
    ASSERT_BYTES(buffer_bytes(&buffer), BYTES("\\\"é\\\\\\u000a\\u0000\\u001b\\u007f\\u009b."));
    buffer_fini(&buffer);
}

static void escaping_leaves_nothing_that_is_not_utf8(void **state)
{
    struct buffer buffer = {0};

    (void)state;
    buffer_add_escaped(&buffer, BYTES("\xff€\xc3.😀\xe2\x82"));
    ASSERT_BYTES(buffer_bytes(&buffer), BYTES("\\ufffd€\\ufffd.😀\\ufffd\\ufffd"));
    buffer_fini(&buffer);
}

static void a_pair_is_read_whole_or_not_at_all(void **state)
{
    struct buffer buffer = {0};
    struct bytes name = {0}, value = {0};

    (void)state;
    buffer_add_sized(&buffer, BYTES("name"));
    buffer_add_sized(&buffer, BYTES("value"));
    struct bytes all = buffer_bytes(&buffer);
    for (size_t size = 0; size < all.size; size++) {
        struct bytes cut = {all.data, size};
        assert_false(bytes_take_pair(&cut, &name, &value));
        assert_int_equal(cut.size, size);
    }
    assert_true(bytes_take_pair(&all, &name, &value));
    ASSERT_BYTES(name, BYTES("name"));
    ASSERT_BYTES(value, BYTES("value"));
    assert_int_equal(all.size, 0);
    buffer_fini(&buffer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SEEDED_TEST(bytes_leave_in_the_order_that_they_came),
        cmocka_unit_test(a_buffer_that_is_never_quite_empty_does_not_grow),
        cmocka_unit_test(clearing_gives_back_a_large_allocation),
        cmocka_unit_test(numbers_are_written_in_full),
        cmocka_unit_test(escaping_leaves_no_quote_or_control_character),
        cmocka_unit_test(escaping_leaves_nothing_that_is_not_utf8),
        cmocka_unit_test(a_pair_is_read_whole_or_not_at_all),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
