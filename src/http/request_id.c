#include "http/request_id.h"

#include <assert.h>
#include <uv.h>

enum { UUID_BYTES = 16 };

void request_id_adopt(struct request_id *id, struct bytes offered)
{
    if (offered.size == 0 || offered.size > sizeof id->text)
        return;
    for (size_t i = 0; i < offered.size; i++)
        if (offered.data[i] < ' ' || offered.data[i] > '~')
            return;
    memcpy(id->text, offered.data, offered.size);
    id->size = (uint8_t)offered.size;
}

/* One system call serves 256 requests. */
static uint8_t *take_random_bytes(void)
{
    static uint8_t pool[256 * UUID_BYTES];
    static size_t left;

    if (!left) {
        int error = uv_random(NULL, NULL, pool, sizeof pool, 0, NULL);
        assert(!error);
        left = sizeof pool;
    }
    left -= UUID_BYTES;
    return pool + left;
}

void request_id_make(struct request_id *id)
{
    static const char hex[] = "0123456789abcdef";
    uint8_t *uuid = take_random_bytes();

    uuid[6] = (uint8_t)((uuid[6] & 0x0f) | 0x40); /* Version 4. */
    uuid[8] = (uint8_t)((uuid[8] & 0x3f) | 0x80); /* The RFC 4122 variant. */
    id->size = 0;
    for (int i = 0; i < UUID_BYTES; i++) {
        if (i == 4 || i == 6 || i == 8 || i == 10)
            id->text[id->size++] = '-';
        id->text[id->size++] = hex[uuid[i] >> 4];
        id->text[id->size++] = hex[uuid[i] & 15];
    }
}
