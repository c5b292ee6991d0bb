#include "http/request_id.h"

#include <assert.h>
#include <uv.h>

enum { UUID_BYTES = 16, POOL_IDS = 256 }; /* One system call gets randomness for POOL_IDS ids. */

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

void request_id_make(struct request_id *id)
{
    static const char hex[] = "0123456789abcdef";
    static uint8_t pool[POOL_IDS][UUID_BYTES];
    static size_t used;

    int error = used % POOL_IDS ? 0 : uv_random(NULL, NULL, pool, sizeof pool, 0, NULL);
    assert(!error);
    uint8_t *uuid = pool[used++ % POOL_IDS];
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
