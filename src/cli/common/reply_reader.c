#include "cli/common/reply_reader.h"

#include "base/list.h"
#include "base/units.h"

static int on_head(llhttp_t *parser)
{
    struct reply_reader *reader = CONTAINER_OF(parser, struct reply_reader, parser);

    reader->status = parser->status_code;
    return reader->is_for_head; /* 1 tells llhttp that no body follows. */
}

static int on_body(llhttp_t *parser, const char *data, size_t size)
{
    struct reply_reader *reader = CONTAINER_OF(parser, struct reply_reader, parser);
    size_t most = reply_reader_is_2xx(reader) ? reader->body_bytes_max : REPLY_ERROR_BYTES_MAX;

    size = units_min(size, most - buffer_size(&reader->body));
    buffer_add(&reader->body, (struct bytes){data, size});
    return 0;
}

static int on_complete(llhttp_t *parser)
{
    struct reply_reader *reader = CONTAINER_OF(parser, struct reply_reader, parser);

    reader->is_complete = reader->status >= 200; /* The real reply follows a 1xx. */
    reader->keeps_alive = llhttp_should_keep_alive(parser);
    return reader->is_complete ? HPE_PAUSED : 0;
}

void reply_reader_start(struct reply_reader *reader, const char *method, size_t body_bytes_max)
{
    static const llhttp_settings_t settings = {
        .on_headers_complete = on_head, .on_body = on_body, .on_message_complete = on_complete};

    buffer_clear(&reader->body);
    *reader = (struct reply_reader){.body = reader->body,
                                    .is_for_head = !strcmp(method, "HEAD"),
                                    .body_bytes_max = body_bytes_max};
    llhttp_init(&reader->parser, HTTP_RESPONSE, &settings);
}

const char *reply_reader_feed(struct reply_reader *reader, struct bytes bytes)
{
    llhttp_errno_t error = bytes.size ? llhttp_execute(&reader->parser, bytes.data, bytes.size)
                                      : llhttp_finish(&reader->parser);

    if (reader->is_complete)
        return NULL;
    if (!bytes.size)
        return "the server closed the connection before its answer had ended";
    return error == HPE_OK ? NULL : "the answer is not HTTP";
}

char *reply_reader_describe(const struct reply_reader *reader)
{
    struct buffer text = {0};

    buffer_add_format(&text, "status %d: ", reader->status);
    buffer_add_escaped(&text, buffer_bytes(&reader->body));
    buffer_add(&text, BYTES("\0"));
    return text.memory;
}
