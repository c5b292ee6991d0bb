/* A request's X-Request-ID: the client's own if it is usable, else a random UUID. */
#pragma once

#include "base/bytes.h"

enum { REQUEST_ID_BYTES_MAX = 128 };

struct request_id {
    uint8_t size; /* 0: none yet. */
    char text[REQUEST_ID_BYTES_MAX];
};

/* Copies `offered` if it is printable ASCII that fits, and otherwise does nothing. */
void request_id_adopt(struct request_id *id, struct bytes offered);
void request_id_make(struct request_id *id);
