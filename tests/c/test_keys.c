#include "http/keys.h"

#include "check.h"

#include <stdlib.h>

static char *parse(struct keys *keys, struct bytes content)
{
    return keys_parse(keys, content, "keys");
}

static void assert_refused(struct bytes content, const char *message)
{
    struct keys keys = {0};

    assert_null(parse(&keys, BYTES("old")));
    char *error = parse(&keys, content);
    assert_non_null(error);
    assert_non_null(strstr(error, message));
    assert_null(strstr(error, "secret"));
    assert_true(keys_accept(&keys, BYTES("Bearer old")));
    free(error);
    keys_fini(&keys);
}

static void a_utf8_file_reads_the_same_however_it_was_saved(void **state)
{
    const struct bytes files[] = {
        BYTES("k#1\nK==\n"),
        BYTES("k#1\rK=="),
        BYTES("\xef\xbb\xbfk#1\r\nK==\r\n"),
        BYTES("# Caf\xe9\n\n \tk#1 \t# Until May\nK==\t\n\n"),
    };
    struct keys keys = {0};

    (void)state;
    for (size_t i = 0; i < sizeof files / sizeof *files; i++) {
        assert_null(parse(&keys, files[i]));
        assert_int_equal(keys.count, 2);
        assert_string_equal(keys.all[0], "k#1");
        assert_string_equal(keys.all[1], "K==");
    }
    keys_fini(&keys);
}

static void a_mistake_is_named_but_not_quoted_and_leaves_the_keys(void **state)
{
    (void)state;
    assert_refused(BYTES(""), "keys has no key");
    assert_refused(BYTES("#secret\n\n"), "keys has no key");
    assert_refused(BYTES("a\r\n\"secret\""), "keys:2: a key has no quotes");
    assert_refused(BYTES("Bearer secret"), "keys:1: a key has no spaces");
    assert_refused(BYTES("API_KEY=secret"), "keys:1: this sets a variable");
    assert_refused(BYTES("secret\xc2\xa0"), "keys:1: a key has only visible ASCII");
    assert_refused(BYTES("a\r\n\x1a"), "keys:2: a key has only visible ASCII");
    assert_refused(BYTES("\xff\xfek\0\r\0\n\0"), "keys:1: this has NUL bytes");
    assert_refused(BYTES("\0#\0\n\0k"), "Save it as UTF-8");
    assert_refused(BYTES("a\nsecret\0more"), "keys:2: this has NUL bytes");
    assert_refused(BYTES("\x1f\x8b\x08\0secret"), "keys:1: this has NUL bytes");
}

static void each_limit_is_exact(void **state)
{
    struct buffer text = {0};
    struct keys keys = {0};

    (void)state;
    buffer_add_format(&text, "Bearer %0*d", KEYS_KEY_BYTES_MAX, 7);
    assert_null(parse(&keys, bytes_after(buffer_bytes(&text), strlen("Bearer "))));
    assert_true(keys_accept(&keys, buffer_bytes(&text)));
    buffer_add(&text, BYTES("7"));
    assert_false(keys_accept(&keys, buffer_bytes(&text)));
    assert_refused(bytes_after(buffer_bytes(&text), strlen("Bearer ")), "longer than 1,024");

    buffer_clear(&text);
    for (int i = 0; i < KEYS_MAX; i++)
        buffer_add_format(&text, "%d\n", i);
    assert_null(parse(&keys, buffer_bytes(&text)));
    buffer_add(&text, BYTES("more"));
    assert_refused(buffer_bytes(&text), "keys:1025: a file holds at most 1,024");

    char *error = keys_read(&keys, "/dev/zero");
    assert_non_null(strstr(error, "is over 2 MiB"));
    free(error);
    buffer_fini(&text);
    keys_fini(&keys);
}

static void only_a_whole_key_is_accepted(void **state)
{
    static const char *const accepted[] = {"Bearer one", "bearer   t:wo",
                                           "Basic Om9uZQ==" /* :one */,
                                           "BASIC bWU6dDp3bw" /* me:t:wo */};
    static const char *const refused[] = {"",
                                          "one",
                                          "Bearer",
                                          "Bearer ",
                                          "Bearer on",
                                          "Bearer ONE",
                                          "Bearer ones",
                                          "Token one",
                                          "Bearerone",
                                          "Bearer one t:wo",
                                          "Basic",
                                          "Basic one",
                                          "Basic Og==" /* : */,
                                          "Basic b25l" /* one */,
                                          "Basic b25lOg==" /* one: */,
                                          "Basic Om9uZQA=" /* :one, and a NUL */};
    struct keys keys = {0};

    (void)state;
    assert_false(keys_accept(&keys, BYTES("Bearer ")));
    assert_null(parse(&keys, BYTES("one\nt:wo")));
    for (size_t i = 0; i < sizeof accepted / sizeof *accepted; i++)
        assert_true(keys_accept(&keys, bytes_from(accepted[i])));
    for (size_t i = 0; i < sizeof refused / sizeof *refused; i++)
        assert_false(keys_accept(&keys, bytes_from(refused[i])));
    keys_fini(&keys);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_utf8_file_reads_the_same_however_it_was_saved),
        cmocka_unit_test(a_mistake_is_named_but_not_quoted_and_leaves_the_keys),
        cmocka_unit_test(each_limit_is_exact),
        cmocka_unit_test(only_a_whole_key_is_accepted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
