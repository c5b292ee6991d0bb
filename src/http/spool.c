#include "http/spool.h"

#include "base/alloc.h"
#include "base/units.h"

#include <stdlib.h>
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
    for (size_t done = 0; done < bytes.size;) {
        ssize_t written =
            pwrite(spool->fd, bytes.data + done, bytes.size - done, (off_t)(spool->end + done));
        if (written <= 0)
            return written ? -errno : -ENOSPC;
        done += (size_t)written;
    }
    spool->end += bytes.size;
    return 0;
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

static void on_closed(uv_fs_t *operation)
{
    uv_fs_req_cleanup(operation);
    free(operation);
}

/* The close frees the file's pages, which takes long enough to stall the loop. */
void spool_close(struct spool *spool, struct body_pool *pool)
{
    if (!spool->is_open)
        return;
    uv_fs_close(pool->loop, alloc_zeroed(1, sizeof(uv_fs_t)), spool->fd, on_closed);
    pool->descriptors--;
    *spool = (struct spool){0};
}
