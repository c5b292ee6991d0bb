/* Turns a client's bytes into one request at a time.
 *
 * llhttp does the parsing. This adds our limits, and refuses what llhttp 8 lets through although
 * two servers could read it differently: folded or nameless headers, bare line feeds, and any
 * Transfer-Encoding but "chunked". Trailers are read and dropped. */
#pragma once

#include "http/body.h"
#include "http/request_id.h"
#include "http/stream.h"

#include <llhttp.h>

enum { PARSER_HEAD_BYTES_MAX = 64 << 10, PARSER_HEADERS_MAX = 256 };

enum parser_result { PARSER_MORE, PARSER_DONE, PARSER_REFUSED };

struct parser {
    struct http_request request; /* Points into this parser. The owner sets its body. */
    struct body body;
    bool has_head, keep_alive;
    bool awaits_continue; /* The client holds back its body until it gets "100 Continue". */

    const char *(*authorize)(struct stream *stream); /* Returns NULL, or a 401's text. */
    struct stream *stream;
    int refusal_status;
    char refusal[200];

    llhttp_t llhttp;
    struct request_id id;
    struct buffer target, path, headers, field;
    size_t name_bytes; /* `field` holds a header's name, of this size, and then its value. */
    size_t head_bytes, line_bytes, lines;
    uint64_t input_bytes, chunks;
    char last_byte;
    char first_line_end[sizeof "HTTP/1.1\r" - 1];
    bool scanned_head;
    unsigned header_count, hosts, encodings;
};

void parser_init(struct parser *parser, struct body_pool *pool, void (*on_written)(struct body *));
void parser_fini(struct parser *parser);

/* Forgets the request, and expects the next. */
void parser_reset(struct parser *parser);

/* Consumes `input` up to the end of the request. Unless it returns PARSER_MORE, reset it next. */
enum parser_result parser_feed(struct parser *parser, struct bytes *input);

size_t parser_memory_bytes(const struct parser *parser);

/* Gives the request a random id if it has none, as when it is refused early. */
void parser_ensure_id(struct parser *parser);
