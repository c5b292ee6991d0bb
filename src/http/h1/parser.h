/* Turns a client's bytes into one request at a time.
 *
 * llhttp does the parsing. This adds our limits, and refuses what llhttp 8 lets through although
 * two servers could read it differently: folded or nameless headers, bare line feeds, and any
 * Transfer-Encoding but "chunked". Trailers are read and dropped. */
#pragma once

#include "http/body.h"
#include "http/request_id.h"

#include <llhttp.h>

enum { PARSER_HEAD_BYTES_MAX = 64 << 10, PARSER_HEADERS_MAX = 256 };

struct http_request {
    struct bytes method;
    struct bytes target; /* As sent, less any scheme and host. */
    struct bytes path;   /* Decoded, and without the query. */
    uint8_t minor_version;
    bool keep_alive;
    bool wants_websocket;
    struct request_id id;
    struct buffer headers; /* Pairs. Names are in lower case, and x-request-id is `id`. */
    struct body body;
};

enum parser_result { PARSER_MORE, PARSER_DONE, PARSER_REFUSED };

struct parser {
    struct http_request request;
    bool has_head;
    bool awaits_continue; /* The client holds back its body until it hears "100 Continue". */

    /* May be NULL. Sees the head before any of the body, and returns NULL or the text of a 401. */
    const char *(*authorize)(struct parser *parser);
    int refusal_status;
    char refusal[200];

    llhttp_t llhttp;
    struct buffer target, path, field;
    size_t name_bytes; /* `field` is a header's name, then its value. */
    size_t head_bytes, line_bytes, lines;
    uint64_t input_bytes, chunks;
    char last_byte;
    char first_line_end[sizeof "HTTP/1.1\r" - 1];
    bool scanned_head;
    unsigned headers, hosts, encodings;
};

void parser_init(struct parser *parser, struct body_pool *pool, void (*on_written)(struct body *));
void parser_fini(struct parser *parser);

/* Forgets the request, and expects the next. */
void parser_reset(struct parser *parser);

/* Consumes `input` up to the end of the request. Unless it returns PARSER_MORE, reset it next. */
enum parser_result parser_feed(struct parser *parser, struct bytes *input);

size_t parser_memory_bytes(const struct parser *parser);

/* For `authorize`. */
bool parser_expects_body(const struct parser *parser);

/* Finds the first with this name, which is in lower case. */
bool parser_find_header(const struct http_request *request, struct bytes name, struct bytes *value);
