#include "http/h1/spool.h"

#include "base/units.h"

#include <unistd.h>

int spool_open(struct spool *spool, struct body_pool *pool)
{
    if (spool->is_open)
        return 0;

    int fd = body_open_file(pool);
    if (fd < 0)
        return fd;
    *spool = (struct spool){.is_open = true, .fd = fd};
    return 0;
}

int spool_add(struct spool *spool, struct bytes bytes)
{
    int error = body_write_file(spool->fd, bytes, spool->end);

    if (!error)
        spool->end += bytes.size;
    return error;
}

int spool_peek(const struct spool *spool, size_t size, struct bytes *piece)
{
    static char shared[SPOOL_PIECE_BYTES];

    size = units_min(units_min(size, sizeof shared), spool_size(spool));
    ssize_t got = pread(spool->fd, shared, size, (off_t)spool->start);
    if (got <= 0)
        return got ? -errno : -EIO;
    *piece = (struct bytes){shared, (size_t)got};
    return 0;
}

void spool_close(struct spool *spool, struct body_pool *pool)
{
    if (!spool->is_open)
        return;
    body_close_file(pool->loop, spool->fd);
    pool->descriptors--;
    *spool = (struct spool){0};
}
