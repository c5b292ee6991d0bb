#include "http/stream.h"

#include "base/alloc.h"
#include "base/buffer.h"
#include "http/store.h"

#include <assert.h>
#include <stdlib.h>

bool stream_find_header(const struct stream *stream, struct bytes name, struct bytes *value)
{
    struct bytes rest = stream->request->headers, each;

    while (bytes_take_pair(&rest, &each, value))
        if (bytes_equal(each, name))
            return true;
    return false;
}

void stream_answer(struct stream *stream, int status, const char *content_type,
                   const char *const *own_headers, struct bytes body)
{
    struct buffer headers = {0};
    buffer_add_sized(&headers, BYTES("content-type"));
    buffer_add_sized(&headers, bytes_from(content_type));
    buffer_add_sized(&headers, BYTES("x-content-type-options"));
    buffer_add_sized(&headers, BYTES("nosniff"));

    struct reply_head head = {status, buffer_bytes(&headers), own_headers};
    const char *error = stream->carrier->start_reply(stream, &head, body.size);
    assert(!error);
    stream->carrier->send(stream, body, true);
    buffer_fini(&headers);
}

struct account *account_new(void)
{
    struct account *account = alloc_zeroed(1, sizeof *account);

    account->references = 1;
    return account;
}

void account_release(struct account *account)
{
    if (--account->references == 0)
        free(account);
}

bool account_has_room(const struct account *account, uint64_t size)
{
    return !account->store ||
           store_fits_new_file(account->store, account, (struct store_usage){0}, size) ||
           store_fits_unspooled_reply(account->store, account, size, true);
}
