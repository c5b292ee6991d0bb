#include "http/h1/reply.h"

#include <stdio.h>
#include <time.h>

/* What the app's own headers say. */
struct declared {
    uint64_t length; /* Or STREAM_SIZE_UNKNOWN. */
    bool close, date, request_id;
};

static struct bytes reason_phrase(int status)
{
    static const char *const phrases[600] = {
        [101] = "Switching Protocols",
        [200] = "OK",
        [201] = "Created",
        [202] = "Accepted",
        [204] = "No Content",
        [206] = "Partial Content",
        [301] = "Moved Permanently",
        [302] = "Found",
        [303] = "See Other",
        [304] = "Not Modified",
        [307] = "Temporary Redirect",
        [308] = "Permanent Redirect",
        [400] = "Bad Request",
        [401] = "Unauthorized",
        [403] = "Forbidden",
        [404] = "Not Found",
        [405] = "Method Not Allowed",
        [406] = "Not Acceptable",
        [408] = "Request Timeout",
        [409] = "Conflict",
        [410] = "Gone",
        [413] = "Content Too Large",
        [414] = "URI Too Long",
        [415] = "Unsupported Media Type",
        [417] = "Expectation Failed",
        [422] = "Unprocessable Content",
        [426] = "Upgrade Required",
        [429] = "Too Many Requests",
        [431] = "Request Header Fields Too Large",
        [500] = "Internal Server Error",
        [501] = "Not Implemented",
        [502] = "Bad Gateway",
        [503] = "Service Unavailable",
        [504] = "Gateway Timeout",
        [505] = "HTTP Version Not Supported",
        [507] = "Insufficient Storage",
    };
    return status < 600 && phrases[status] ? bytes_from(phrases[status]) : BYTES("");
}

static struct bytes date_line(void)
{
    static char line[48];
    static size_t size;
    static time_t written_at;
    time_t now = time(NULL);

    if (now != written_at) {
        struct tm parts;
        gmtime_r(&now, &parts);
        size = strftime(line, sizeof line, "date: %a, %d %b %Y %H:%M:%S GMT\r\n", &parts);
        written_at = now;
    }
    return (struct bytes){line, size};
}

static bool is_token(struct bytes name)
{
    for (size_t i = 0; i < name.size; i++) {
        char c = name.data[i];
        bool is_letter = (c | 0x20) >= 'a' && (c | 0x20) <= 'z';
        if (!is_letter && !(c >= '0' && c <= '9') && !(c && strchr("-!#$%&'*+.^_`|~", c)))
            return false;
    }
    return name.size > 0;
}

static bool is_field_value(struct bytes value)
{
    for (size_t i = 0; i < value.size; i++) {
        unsigned char byte = (unsigned char)value.data[i];
        if ((byte < ' ' && byte != '\t') || byte == 0x7f)
            return false;
    }
    return true;
}

static bool parse_length(struct bytes text, uint64_t *length)
{
    *length = 0;
    for (size_t i = 0; i < text.size; i++) {
        if (text.data[i] < '0' || text.data[i] > '9')
            return false;
        *length = *length * 10 + (uint64_t)(text.data[i] - '0');
    }
    return text.size > 0 && text.size < 19;
}

static void add_header(struct buffer *out, struct bytes name, struct bytes value)
{
    buffer_add(out, name);
    buffer_add(out, BYTES(": "));
    buffer_add(out, value);
    buffer_add(out, BYTES("\r\n"));
}

/* Copies the app's headers, except those that frame the reply, which we write. */
static const char *add_headers(struct buffer *out, struct bytes headers, struct declared *declared)
{
    struct bytes name, value;

    while (bytes_take_pair(&headers, &name, &value)) {
        if (!is_token(name) || !is_field_value(value))
            return "a header has a character that HTTP does not allow there";
        if (bytes_equal_nocase(name, BYTES("content-length"))) {
            uint64_t length;
            if (!parse_length(value, &length) ||
                (declared->length != STREAM_SIZE_UNKNOWN && declared->length != length))
                return "its Content-Length is not one number";
            declared->length = length;
        } else if (bytes_equal_nocase(name, BYTES("connection"))) {
            declared->close |= bytes_equal_nocase(value, BYTES("close"));
        } else if (!bytes_equal_nocase(name, BYTES("transfer-encoding"))) {
            declared->date |= bytes_equal_nocase(name, BYTES("date"));
            declared->request_id |= bytes_equal_nocase(name, BYTES("x-request-id"));
            add_header(out, name, value);
        }
    }
    return headers.size ? "its headers are cut short" : NULL;
}

static void add_framing(struct reply *reply, struct buffer *out, const struct http_request *request,
                        uint64_t length, bool has_body)
{
    if (length != STREAM_SIZE_UNKNOWN) {
        buffer_add(out, BYTES("content-length: "));
        buffer_add_decimal(out, length);
        buffer_add(out, BYTES("\r\n"));
    }
    if (!has_body) {
        reply->framing = REPLY_NO_BODY;
    } else if (length != STREAM_SIZE_UNKNOWN) {
        reply->framing = REPLY_LENGTH;
        reply->remaining_bytes = length;
    } else if (request->version == 11) {
        reply->framing = REPLY_CHUNKED;
        buffer_add(out, BYTES("transfer-encoding: chunked\r\n"));
    } else {
        reply->framing = REPLY_UNTIL_CLOSE;
        reply->keep_alive = false;
    }
    if (!reply->keep_alive)
        buffer_add(out, BYTES("connection: close\r\n"));
    else if (request->version == 10)
        buffer_add(out, BYTES("connection: keep-alive\r\n"));
}

const char *reply_start(struct reply *reply, struct buffer *out, const struct http_request *request,
                        const struct reply_head *head, uint64_t body_bytes)
{
    bool is_upgrade = head->status == STREAM_WEBSOCKET_STATUS && request->wants_websocket;
    if ((head->status < 200 && !is_upgrade) || head->status > 999)
        return "its status is not from 200 to 999";

    size_t size_before = buffer_size(out);
    buffer_add(out, BYTES("HTTP/1.1 "));
    buffer_add_decimal(out, (uint64_t)head->status);
    buffer_add(out, BYTES(" "));
    buffer_add(out, reason_phrase(head->status));
    buffer_add(out, BYTES("\r\n"));

    struct declared declared = {.length = STREAM_SIZE_UNKNOWN};
    const char *error = add_headers(out, head->headers, &declared);
    bool has_body =
        head->status != 204 && head->status != 304 && !bytes_equal(request->method, BYTES("HEAD"));
    if (has_body && body_bytes != STREAM_SIZE_UNKNOWN) {
        if (!error && declared.length != STREAM_SIZE_UNKNOWN && declared.length != body_bytes)
            error = "its body is not as long as its Content-Length says";
        declared.length = body_bytes;
    }
    if (error) {
        out->end = out->start + size_before;
        return error;
    }

    reply->keep_alive &= !declared.close;
    if (is_upgrade) {
        *reply = (struct reply){.framing = REPLY_UNTIL_CLOSE};
        buffer_add(out, BYTES("upgrade: websocket\r\nconnection: Upgrade\r\n"));
    } else {
        add_framing(reply, out, request,
                    head->status == 204 ? STREAM_SIZE_UNKNOWN : declared.length, has_body);
    }
    if (!declared.date)
        buffer_add(out, date_line());
    if (!declared.request_id)
        add_header(out, BYTES("x-request-id"), request->id);
    for (const char *const *own = head->own_headers; own && *own; own += 2)
        add_header(out, bytes_from(own[0]), bytes_from(own[1]));
    buffer_add(out, BYTES("\r\n"));
    return NULL;
}

const char *reply_add(struct reply *reply, struct buffer *out, struct bytes body, bool last)
{
    switch (reply->framing) {
    case REPLY_NO_BODY:
        break;
    case REPLY_LENGTH:
        if (body.size > reply->remaining_bytes || (last && body.size < reply->remaining_bytes))
            return "its body is not as long as its Content-Length says";
        reply->remaining_bytes -= body.size;
        buffer_add(out, body);
        break;
    case REPLY_CHUNKED:
        if (body.size) {
            out->end += (size_t)snprintf(buffer_reserve(out, 20), 20, "%zx\r\n", body.size);
            buffer_add(out, body);
            buffer_add(out, BYTES("\r\n"));
        }
        if (last)
            buffer_add(out, BYTES("0\r\n\r\n"));
        break;
    case REPLY_UNTIL_CLOSE:
        buffer_add(out, body);
        break;
    }
    return NULL;
}
