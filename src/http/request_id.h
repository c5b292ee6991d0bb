/* A request's X-Request-ID: the client's own if it is usable, else a random UUID. */
#pragma once

#include "base/bytes.h"

enum { REQUEST_ID_BYTES_MAX = 128 };

struct request_id {
    uint8_t size; /* 0: none yet. */
    char text[REQUEST_ID_BYTES_MAX];
};

/* Takes printable ASCII that fits, and passes over anything else. */
void request_id_adopt(struct request_id *id, struct bytes offered);
void request_id_make(struct request_id *id);

static inline struct bytes request_id_bytes(const struct request_id *id)
{
    return (struct bytes){id->text, id->size};
}
