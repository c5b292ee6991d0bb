/* The same bytes as a size, as a URL, as a path to route, and as text to escape. */
#include "base/alloc.h"
#include "base/units.h"
#include "base/url.h"
#include "fuzz.h"
#include "http/router.h"

#include <math.h>
#include <stdlib.h>

/* A size that is shown can be typed back, to the three digits that it has. */
static bool check_size(struct bytes input)
{
    char *text = alloc_format("%.*s", BYTES_ARGS(input));
    uint64_t bytes, again;
    bool is_size = !units_parse_bytes(text, &bytes);

    free(text);
    assert(!is_size || bytes < UINT64_C(1) << 62);
    if (is_size && bytes >= KIB(1) && bytes < UINT64_C(1) << 61) {
        int error = units_parse_bytes(units_show_bytes(bytes).text, &again);
        assert(!error && fabs((double)again / (double)bytes - 1) < 0.006);
    }
    return is_size;
}

static void check_url(struct bytes input)
{
    struct buffer encoded = {0}, scratch = {0};
    struct bytes path, query;

    url_split(input, &path, &query);
    assert(path.data == input.data && path.size + query.size <= input.size);
    assert(bytes_before(path, '?').size == path.size && bytes_before(path, '#').size == path.size);
    assert(bytes_before(query, '#').size == query.size);

    size_t saved = input.size - url_decode(input, &scratch).size;
    assert(saved % 2 == 0 && saved / 2 * 3 <= input.size);
    for (size_t i = 0; i < input.size; i++)
        buffer_add_format(&encoded, i % 2 ? "%%%02x" : "%%%02X", (uint8_t)input.data[i]);
    assert(bytes_equal(url_decode(buffer_bytes(&encoded), &scratch), input));
    buffer_fini(&encoded);
    buffer_fini(&scratch);
}

static void check_route(struct bytes path)
{
    static char prefixes[][8] = {"", "/a", "/a-", "/ab", "/a/b", "/a/b/c"}; /* Shortest first. */
    struct router router = {0};
    const char *longest = NULL;
    struct bytes rest;

    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        size_t size = strlen(prefixes[i]);
        router_add(&router, prefixes[i], prefixes[i]);
        if (size <= path.size && !memcmp(path.data, prefixes[i], size) &&
            (size == path.size || path.data[size] == '/'))
            longest = prefixes[i];
    }
    assert(router_find(&router, path, &rest) == longest);
    assert(!longest || bytes_equal(rest, bytes_after(path, strlen(longest))));
    router_fini(&router);
}

static void check_escape(struct bytes input)
{
    struct buffer quoted = {0};

    buffer_add(&quoted, BYTES("\""));
    buffer_add_escaped(&quoted, input);
    buffer_add(&quoted, BYTES("\""));
    assert(fuzz_is_one_line(buffer_bytes(&quoted)));

    json_t *read = json_loadb(buffer_bytes(&quoted).data, buffer_size(&quoted),
                              JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    assert(read);
    assert(!fuzz_is_utf8(input) ||
           bytes_equal((struct bytes){json_string_value(read), json_string_length(read)}, input));
    json_decref(read);
    buffer_fini(&quoted);
}

bool fuzz_one(struct bytes input)
{
    check_url(input);
    if (input.size && input.data[0] == '/')
        check_route(input);
    check_escape(input);
    return check_size(input);
}
