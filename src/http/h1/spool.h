/* The part of a reply that waits for its client in an unlinked file: a queue of bytes.
 *
 * It is written and read on the loop, through the page cache. A replica sends a whole reply without
 * pause, so a write that was left to a thread would let the reply pile up in memory meanwhile.
 * Zeroed means closed. */
#pragma once

#include "http/body.h"

enum { SPOOL_PIECE_BYTES = 256 << 10 };

struct spool {
    bool is_open;
    int fd;
    uint64_t start, end; /* The file keeps what has been consumed, until it is closed. */
};

/* These return 0 or a negative errno. After a failure the contents are as they were. */
int spool_open(struct spool *spool, struct body_pool *pool);
int spool_add(struct spool *spool, struct bytes bytes);

/* Reads the first `size` bytes or fewer. They last until the next call for any spool. */
int spool_peek(const struct spool *spool, size_t size, struct bytes *piece);

/* Does nothing if the spool is closed already. */
void spool_close(struct spool *spool, struct body_pool *pool);

static inline uint64_t spool_size(const struct spool *spool)
{
    return spool->end - spool->start;
}
