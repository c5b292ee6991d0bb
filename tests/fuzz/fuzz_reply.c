/* An app's status, headers and body. Unless they are refused, a client reads exactly one reply from
 * what is written, and it has that status and body.
 *
 * The input is a byte of choices, two of status, and then NAME:VALUE lines, a blank one and a body.
 */
#include "fuzz.h"
#include "http/h1/reply.h"

#include <llhttp.h>

enum { IS_HEAD = 1, IS_OLD = 2, KEEPS_ALIVE = 4, IS_STREAMED = 8 };

struct received {
    unsigned begun, ended;
    bool is_head;
    int status;
    struct buffer body;
};

static int on_begin(llhttp_t *client)
{
    ((struct received *)client->data)->begun++;
    return 0;
}

static int on_head(llhttp_t *client)
{
    struct received *received = client->data;

    received->status = client->status_code;
    return received->is_head || received->status == 204 ||
           received->status == 304; /* No body follows. */
}

static int on_body(llhttp_t *client, const char *data, size_t size)
{
    buffer_add(&((struct received *)client->data)->body, (struct bytes){data, size});
    return 0;
}

static int on_end(llhttp_t *client)
{
    ((struct received *)client->data)->ended++;
    return 0;
}

static void read_as_client(struct bytes written, bool is_closed, struct received *received)
{
    static const llhttp_settings_t settings = {.on_message_begin = on_begin,
                                               .on_headers_complete = on_head,
                                               .on_body = on_body,
                                               .on_message_complete = on_end};
    llhttp_t client;

    llhttp_init(&client, HTTP_RESPONSE, &settings);
    client.data = received;
    llhttp_errno_t error = llhttp_execute(&client, written.data, written.size);
    assert(error == HPE_OK);
    if (is_closed)
        llhttp_finish(&client);
}

static struct buffer take_headers(struct bytes *input)
{
    struct buffer headers = {0};

    for (struct bytes line; (line = fuzz_take_until(input, '\n')).size;) {
        buffer_add_sized(&headers, fuzz_take_until(&line, ':'));
        buffer_add_sized(&headers, line);
    }
    return headers;
}

bool fuzz_one(struct bytes input)
{
    uint64_t choices = fuzz_take(&input, 1);
    struct http_request request = {.method = choices & IS_HEAD ? BYTES("HEAD") : BYTES("GET"),
                                   .id = BYTES("1"),
                                   .version = choices & IS_OLD ? 10 : 11};
    struct reply_head head = {.status = (int)fuzz_take(&input, 2)};
    struct buffer headers = take_headers(&input), out = {0};
    struct bytes half = {input.data, choices & IS_STREAMED ? input.size / 2 : 0};
    struct received received = {.is_head = choices & IS_HEAD};
    struct reply reply = {.keep_alive = choices & KEEPS_ALIVE};

    head.headers = buffer_bytes(&headers);
    const char *fault = reply_start(&reply, &out, &request, &head,
                                    choices & IS_STREAMED ? STREAM_SIZE_UNKNOWN : input.size);
    assert(!fault || !buffer_size(&out));
    bool is_sent = !fault && !reply_add(&reply, &out, half, false) &&
                   !reply_add(&reply, &out, bytes_after(input, half.size), true);
    if (is_sent) {
        read_as_client(buffer_bytes(&out), !reply.keep_alive, &received);
        assert(received.begun == 1 && received.ended == 1 && received.status == head.status);
        assert(bytes_equal(buffer_bytes(&received.body),
                           reply.framing == REPLY_NO_BODY ? BYTES("") : input));
    }
    buffer_fini(&received.body);
    buffer_fini(&headers);
    buffer_fini(&out);
    return is_sent;
}
