/* A client's bytes. They mean the same however they are split, and what is accepted is well formed.
 *
 * The first byte is the size of the pieces. */
#include "base/alloc.h"
#include "base/units.h"
#include "fuzz.h"
#include "http/h1/parser.h"

#include <stdlib.h>

enum { BODY_BYTES_MAX = 1000 };

static void check_headers(const struct parser *parser, struct buffer *transcript)
{
    const struct http_request *request = &parser->request;
    struct bytes headers = request->headers, name, value;
    unsigned hosts = 0, lengths = 0;

    while (bytes_take_pair(&headers, &name, &value) && headers.size) {
        assert(name.size && fuzz_is_one_line(value));
        for (size_t i = 0; i < name.size; i++)
            assert(name.data[i] > ' ' && !strchr(":ABCDEFGHIJKLMNOPQRSTUVWXYZ", name.data[i]));
        hosts += bytes_equal(name, BYTES("host"));
        if (bytes_equal(name, BYTES("content-length"))) {
            char *text = alloc_format("%.*s", BYTES_ARGS(value)), *end;
            assert(strtoull(text, &end, 10) == parser->body.size && !*end);
            free(text);
            lengths++;
        }
        lengths += bytes_equal(name, BYTES("transfer-encoding"));
        buffer_add_sized(transcript, name);
        buffer_add_sized(transcript, value);
    }
    assert(hosts <= 1 && hosts >= (request->version == 11));
    assert(lengths <= 1 && (lengths || !parser->body.size));
    assert(bytes_equal(name, BYTES("x-request-id")) && value.size && fuzz_is_one_line(value));
}

static void check(const struct parser *parser, struct buffer *transcript)
{
    const struct http_request *request = &parser->request;
    struct bytes target = request->target;

    assert(target.size && (target.data[0] == '/' || target.data[0] == '*'));
    for (size_t i = 0; i < target.size; i++)
        assert(target.data[i] > ' ' && target.data[i] <= '~');
    assert(request->path.size <= target.size && parser->body.size <= BODY_BYTES_MAX);
    assert(!bytes_equal(request->method, BYTES("CALL"))); /* The access log shows calls so. */
    check_headers(parser, transcript);
    buffer_add_sized(transcript, request->method);
    buffer_add_sized(transcript, target);
    buffer_add_sized(transcript, request->path);
    buffer_add_sized(transcript, buffer_bytes(&parser->body.memory));
    buffer_add_format(transcript, "%d%d", parser->keep_alive, request->wants_websocket);
}

/* Returns whether it was refused, and adds what came before that to `transcript`. */
static bool parse(struct bytes input, size_t piece_bytes, struct buffer *transcript)
{
    struct body_pool pool = {.body_bytes_max = BODY_BYTES_MAX};
    struct parser parser;
    bool goes_on = true;

    parser_init(&parser, &pool, NULL);
    while (input.size && goes_on) {
        size_t size = units_min(piece_bytes, input.size);
        char *copy = memcpy(alloc_resize(NULL, size), input.data, size); /* For ASan to guard. */
        struct bytes piece = {copy, size};
        enum parser_result result = parser_feed(&parser, &piece);

        free(copy);
        input = bytes_after(input, size - piece.size);
        goes_on = result != PARSER_REFUSED;
        if (result == PARSER_DONE) {
            check(&parser, transcript);
            goes_on = parser.keep_alive;
            parser_reset(&parser);
        }
    }
    int status = parser.refusal_status;
    assert(!status || (status >= 400 && fuzz_is_one_line(bytes_from(parser.refusal))));
    parser_fini(&parser);
    return status;
}

bool fuzz_one(struct bytes input)
{
    size_t piece_bytes = 1 + fuzz_take(&input, 1) % 32;
    struct buffer whole = {0}, split = {0};

    bool is_refused = parse(input, SIZE_MAX, &whole);
    assert(parse(input, piece_bytes, &split) == is_refused);
    assert(bytes_equal(buffer_bytes(&whole), buffer_bytes(&split)));

    bool has_any = buffer_size(&whole);
    buffer_fini(&whole);
    buffer_fini(&split);
    return has_any;
}
