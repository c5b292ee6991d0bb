#include "base/units.h"

#include "check.h"

#include <errno.h>

static void sizes_are_read_as_kubernetes_reads_them(void **state)
{
    static const struct {
        const char *text;
        uint64_t bytes;
    } cases[] = {{"0", 0},           {"512", 512},           {"512B", 512},   {"2k", 2000},
                 {"64MiB", MIB(64)}, {"1.5 GB", 1500000000}, {"3Gi", GIB(3)}, {"1tib", GIB(1024)}};

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t bytes = 1;
        assert_int_equal(units_parse_bytes(cases[i].text, &bytes), 0);
        assert_int_equal(bytes, cases[i].bytes);
    }
}

static void what_is_not_a_size_is_refused(void **state)
{
    static const char *const cases[] = {"", "MiB", "-1", "1XB", "1MiB!", "nan", "inf", "1e9TB"};
    uint64_t bytes;

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_int_equal(units_parse_bytes(cases[i], &bytes), -EINVAL);
}

static void sizes_are_shown_with_few_digits(void **state)
{
    (void)state;
    assert_string_equal(units_show_bytes(0).text, "0 bytes");
    assert_string_equal(units_show_bytes(1023).text, "1023 bytes");
    assert_string_equal(units_show_bytes(KIB(1)).text, "1 KiB");
    assert_string_equal(units_show_bytes(MIB(1536)).text, "1.5 GiB");
    assert_string_equal(units_show_bytes(UINT64_MAX).text, "16777216 TiB");
}

static void times_that_would_overflow_are_never(void **state)
{
    (void)state;
    assert_int_equal(units_ns(1.5), MS(1500));
    assert_int_equal(units_ns(1e12), NEVER);
    assert_int_equal(units_after(1, 2), 3);
    assert_int_equal(units_after(1, NEVER), NEVER);
    assert_int_equal(units_after(NEVER - 1, 2), NEVER);
}

static void a_timer_is_never_early_and_at_most_a_millisecond_late(void **state)
{
    (void)state;
    for (int i = 0; i < 10000; i++) {
        uint64_t now_ns = check_below(MS(5)), due_ns = check_below(MS(5));
        uint64_t fires_ns = now_ns + MS(units_ms_until(due_ns, now_ns));
        assert_in_range(fires_ns, due_ns, units_max(due_ns + MS(1), now_ns));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_read_as_kubernetes_reads_them),
        cmocka_unit_test(what_is_not_a_size_is_refused),
        cmocka_unit_test(sizes_are_shown_with_few_digits),
        cmocka_unit_test(times_that_would_overflow_are_never),
        SEEDED_TEST(a_timer_is_never_early_and_at_most_a_millisecond_late),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
