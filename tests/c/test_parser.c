#include "http/h1/parser.h"

#include "base/alloc.h"
#include "base/units.h"
#include "check.h"

#include <stdlib.h>

#define GET "GET / HTTP/1.1\r\nHost: h\r\n"
#define POST "POST / HTTP/1.1\r\nHost: h\r\n"
#define CHUNKED POST "Transfer-Encoding: chunked\r\n\r\n"

enum { BODY_BYTES_MAX = 10 };

static void describe(const struct parser *parser, struct buffer *transcript)
{
    const struct http_request *request = &parser->request;
    struct bytes headers = request->headers, name, value;

    buffer_add_format(transcript, "%.*s %.*s", BYTES_ARGS(request->method),
                      BYTES_ARGS(request->target));
    if (!bytes_equal(request->path, request->target))
        buffer_add_format(transcript, " (%.*s)", BYTES_ARGS(request->path));
    while (bytes_take_pair(&headers, &name, &value))
        if (name.data[0] == 'x' && headers.size) /* The last is the id, which is random. */
            buffer_add_format(transcript, " %.*s=%.*s", BYTES_ARGS(name), BYTES_ARGS(value));
    if (parser->body.size)
        buffer_add_format(transcript, " [%.*s]", BYTES_ARGS(buffer_bytes(&parser->body.memory)));
    buffer_add(transcript, parser->keep_alive ? BYTES("; ") : BYTES(". "));
}

/* Feeds `input` in pieces of at most `piece_max` bytes, and returns a transcript: each request,
 * ending in ';' if it keeps the connection alive, and then the status of any refusal. */
static struct buffer parse(struct bytes input, size_t piece_max)
{
    struct body_pool pool = {.body_bytes_max = BODY_BYTES_MAX};
    struct buffer transcript = {0};
    struct parser parser;

    parser_init(&parser, &pool, NULL);
    while (input.size && !parser.refusal_status) {
        size_t size = piece_max < input.size ? 1 + check_below(piece_max) : input.size;
        /* A copy, so that a sanitizer sees any read beyond the piece or after its time. */
        char *copy = memcpy(alloc_resize(NULL, size), input.data, size);
        struct bytes piece = {copy, size};
        enum parser_result result = parser_feed(&parser, &piece);
        free(copy);

        input = bytes_after(input, size - piece.size);
        if (result == PARSER_DONE) {
            describe(&parser, &transcript);
            parser_reset(&parser);
        } else if (result == PARSER_REFUSED) {
            buffer_add_format(&transcript, "%d", parser.refusal_status);
        }
    }
    parser_fini(&parser);
    return transcript;
}

static void expect(const char *input, const char *expected)
{
    static const size_t pieces_max[] = {SIZE_MAX, 1, 2, 3, 5, 8, 13, 21, 34, 5000};

    for (size_t i = 0; i < COUNT_OF(pieces_max); i++) {
        struct buffer transcript = parse(bytes_from(input), pieces_max[i]);
        if (!bytes_equal(buffer_bytes(&transcript), bytes_from(expected)))
            print_error("in pieces of at most %zu bytes: %.200s\n", pieces_max[i], input);
        ASSERT_BYTES(buffer_bytes(&transcript), bytes_from(expected));
        buffer_fini(&transcript);
    }
}

static void expect_repeated(const char *before, const char *unit, size_t count, const char *after,
                            const char *expected)
{
    struct buffer input = {0};

    buffer_add(&input, bytes_from(before));
    while (count--)
        buffer_add(&input, bytes_from(unit));
    buffer_add(&input, (struct bytes){after, strlen(after) + 1});
    expect(input.memory, expected);
    buffer_fini(&input);
}

static void requests_follow_one_another(void **state)
{
    (void)state;
    expect("\r\n" GET "\r\n" POST "Content-Length: 4\r\n\r\n \n\r\t\r\n" GET
           "Connection: close\r\n\r\n",
           "GET /; POST / [ \n\r\t]; GET /. ");
    expect("GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\nGET / HTTP/1.0\r\n\r\n",
           "GET /; GET /. ");
    expect(POST "Connection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 2\r\n\r\nhi" GET "\r\n",
           "POST / [hi]; GET /; ");
}

static void names_are_lowered_and_values_trimmed(void **state)
{
    (void)state;
    expect(GET "X-One: \t A  b \t\r\nX-Empty:\r\nX-Blank:  \r\nx-one:\xe9\r\n\r\n",
           "GET / x-one=A  b x-empty= x-blank= x-one=\xe9; ");
}

static void the_path_is_decoded_and_has_no_host(void **state)
{
    (void)state;
    expect("GET /%41%2f%zz%4?%41#x HTTP/1.0\r\n\r\n", "GET /%41%2f%zz%4?%41#x (/A/%zz%4). ");
    expect("GET /a%41 HTTP/1.0\r\n\r\n", "GET /a%41 (/aA). ");
    expect("GET http://h:1/a?b HTTP/1.0\r\n\r\n", "GET /a?b (/a). ");
    expect("GET http://h?b HTTP/1.0\r\n\r\n", "GET /?b (/). ");
    expect("GET http://h HTTP/1.0\r\n\r\n", "GET /. ");
    expect("OPTIONS * HTTP/1.0\r\n\r\n", "OPTIONS *. ");
}

static void chunks_are_joined_and_trailers_dropped(void **state)
{
    (void)state;
    expect(CHUNKED "2;a=b\r\nab\r\n001\r\nc\r\n0\r\nX-Late: 1\r\nHost: 2\r\n\r\n" GET "\r\n",
           "POST / [abc]; GET /; ");
}

static void what_is_not_http_1_is_refused(void **state)
{
    (void)state;
    expect("\x16\x03\x01", "400");
    expect("get / HTTP/1.1\r\n", "400");
    expect("GET /\r\n\r\n", "400");
    expect("SETUP / RTSP/1.0\r\n\r\n", "400");
    expect("GET /HTTP/ RTSP/1.0\r\n\r\n", "400");
    expect("SOURCE / ICE/1.0\r\n\r\n", "400");
    expect("GET a HTTP/1.1\r\n", "400");
    expect("GET /a b HTTP/1.1\r\n", "400");
    expect("GET /\x1b HTTP/1.1\r\n", "400");
    expect("GET /\xff HTTP/1.1\r\n", "400");
    expect("CONNECT h:1 HTTP/1.1\r\nHost: h\r\n\r\n", "400");
    expect("GET / HTTP/2.0\r\nHost: h\r\n\r\n", "505");
    expect("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "505");
    expect(GET "Expect: more\r\n\r\n", "417");
}

static void a_head_that_two_servers_could_read_differently_is_refused(void **state)
{
    static const char *const cases[] = {
        "GET / HTTP/1.1\r\n\r\n",
        "GET / HTTP/1.1\nHost: h\r\n\r\n",
        " " GET "\r\n",
        GET "\n",
        GET "Host: h\r\n\r\n",
        GET "A: b\nC: d\r\n\r\n",
        GET "A: b\rC: d\r\n\r\n",
        GET "A:\rC: d\r\n\r\n",
        GET "A: b\r\n c\r\n\r\n",
        GET "A:\r\n\tc\r\n\r\n",
        GET ": b\r\n\r\n",
        GET "A : b\r\n\r\n",
        GET "A\r\n\r\n",
        GET "A: \x01\r\n\r\n",
        POST "Content-Length : 1\r\n\r\nx",
        POST "Content-Length:\r\n\r\n",
        POST "Content-Length: -1\r\n\r\n",
        POST "Content-Length: +1\r\n\r\nx",
        POST "Content-Length: 1, 1\r\n\r\nx",
        POST "Content-Length: 1\r\nContent-Length: 2\r\n\r\nxx",
        POST "Content-Length: 18446744073709551617\r\n\r\nx",
        POST "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        POST "Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
        POST "Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n",
        POST "Transfer-Encoding:\r\n\r\n",
        POST "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        POST "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect(cases[i], "400");
}

static void chunks_that_two_servers_could_read_differently_are_refused(void **state)
{
    static const char *const cases[] = {
        CHUNKED "x\r\n",
        CHUNKED "\r\n",
        CHUNKED "1\na\r\n0\r\n\r\n",
        CHUNKED "1\r\nab\r\n0\r\n\r\n",
        CHUNKED "1\r\na\n0\r\n\r\n",
        CHUNKED "1;a\nb\r\nc\r\n0\r\n\r\n",
        CHUNKED "10000000000000001\r\na\r\n0\r\n\r\n",
        CHUNKED "0\r\n\n" GET "\r\n",
        CHUNKED "0\r\nA: b\n\r\n",
        CHUNKED "0\r\nA:\n\r\n",
        CHUNKED "0\r\nA: b\r\n\n",
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect(cases[i], "400");
}

static void each_limit_is_exact(void **state)
{
    size_t room = PARSER_HEAD_BYTES_MAX - strlen(GET "A: \r\n\r\n");

    (void)state;
    expect_repeated(GET "A: ", "a", room, "\r\n\r\n" GET "\r\n", "GET /; GET /; ");
    expect_repeated(GET "A: ", "a", room + 1, "\r\n\r\n", "431");
    expect_repeated(GET, "A: a\r\n", PARSER_HEADERS_MAX - 1, "\r\n", "GET /; ");
    expect_repeated(GET, "A: a\r\n", PARSER_HEADERS_MAX, "\r\n", "431");
    expect(POST "Content-Length: 10\r\n\r\n0123456789", "POST / [0123456789]; ");
    expect(POST "Content-Length: 11\r\n\r\n", "413");
    expect(CHUNKED "9\r\n012345678\r\n1\r\n9\r\n0\r\n\r\n", "POST / [0123456789]; ");
    expect(CHUNKED "9\r\n012345678\r\n2\r\n", "413");
    expect(CHUNKED "1\r\na\r\nffffffffffffffff\r\n", "413");
}

static void nothing_may_go_on_for_ever(void **state)
{
    (void)state;
    expect_repeated("GET /", "a", PARSER_HEAD_BYTES_MAX, "", "414");
    expect_repeated("", "\r\n", PARSER_HEAD_BYTES_MAX, "", "414");
    expect_repeated(GET "A:", " ", PARSER_HEAD_BYTES_MAX, "", "431");
    expect_repeated(CHUNKED "0\r\n", "A: a\r\n", PARSER_HEAD_BYTES_MAX, "", "431");
    expect_repeated(CHUNKED "0\r\nA:", "  ", PARSER_HEAD_BYTES_MAX, "", "431");
    expect_repeated(CHUNKED "1;a=", "bb", PARSER_HEAD_BYTES_MAX, "", "431");
    expect_repeated(CHUNKED, "00", PARSER_HEAD_BYTES_MAX, "", "431");
}

/* Which fault is met first may depend on the pieces, so the refusal's status is left out. */
static struct bytes requests_in(const struct buffer *transcript)
{
    struct bytes text = buffer_bytes(transcript);
    if (text.size && text.data[text.size - 1] != ' ')
        text.size -= 3;
    return text;
}

static void damaged_input_gives_the_same_requests_however_it_is_split(void **state)
{
    static const char sound[] =
        "PUT http://h/%41?b HTTP/1.1\r\nHost: h\r\nX-A: b\r\nX-B:\r\n"
        "Content-Length: 3\r\n\r\nabc" CHUNKED "2;a=b\r\nab\r\n0\r\nX-C: d\r\n\r\n" GET "\r\n";
    static const char awkward[] = "\r\n\t :;/%0x\"\xff";

    (void)state;
    for (int round = 0; round < 20000; round++) {
        char input[sizeof sound];
        memcpy(input, sound, sizeof sound);
        for (unsigned edits = 1 + check_below(3); edits; edits--)
            input[check_below(sizeof sound)] = awkward[check_below(sizeof awkward)];

        struct buffer whole = parse(BYTES_OF(input), SIZE_MAX);
        struct buffer split = parse(BYTES_OF(input), 1 + check_below(20));
        ASSERT_BYTES(requests_in(&split), requests_in(&whole));
        buffer_fini(&whole);
        buffer_fini(&split);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SEEDED_TEST(requests_follow_one_another),
        SEEDED_TEST(names_are_lowered_and_values_trimmed),
        SEEDED_TEST(the_path_is_decoded_and_has_no_host),
        SEEDED_TEST(chunks_are_joined_and_trailers_dropped),
        SEEDED_TEST(what_is_not_http_1_is_refused),
        SEEDED_TEST(a_head_that_two_servers_could_read_differently_is_refused),
        SEEDED_TEST(chunks_that_two_servers_could_read_differently_are_refused),
        SEEDED_TEST(each_limit_is_exact),
        SEEDED_TEST(nothing_may_go_on_for_ever),
        SEEDED_TEST(damaged_input_gives_the_same_requests_however_it_is_split),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
