/* An Authorization header's value, a line feed, and a key file. Each key that is read is accepted,
 * and no bearer token is unless it is one of them. */
#include "fuzz.h"
#include "http/keys.h"

#include <stdlib.h>

bool fuzz_one(struct bytes input)
{
    struct bytes header = fuzz_take_until(&input, '\n');
    struct buffer bearer = {0};
    struct keys keys = {0};
    bool ends_with_a_key = false;

    char *error = keys_parse(&keys, input, "keys");
    assert(!error == (keys.count > 0));
    for (size_t i = 0; i < keys.count; i++) {
        struct bytes key = bytes_from(keys.all[i]);
        assert(key.size && fuzz_is_one_line(key));
        buffer_clear(&bearer);
        buffer_add_format(&bearer, "Bearer %s", keys.all[i]);
        assert(keys_accept(&keys, buffer_bytes(&bearer)));
        ends_with_a_key |= bytes_equal(bytes_after(header, header.size - key.size), key);
    }
    bool is_accepted = keys_accept(&keys, header);
    assert(!is_accepted || ends_with_a_key ||
           bytes_equal_nocase(bytes_before(header, ' '), BYTES("Basic")));

    free(error);
    buffer_fini(&bearer);
    keys_fini(&keys);
    return is_accepted;
}
