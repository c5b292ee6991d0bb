#include "http/body.h"

#include "base/alloc.h"
#include "base/units.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

enum { UNWRITTEN_BYTES_MAX = 1 << 20 };

/* The file of a large body. It outlives the body while the thread pool is writing to it. */
struct spill {
    uv_work_t work;
    struct body *body; /* NULL once the body has been cleared. */
    int fd, error;
    struct buffer writing; /* Not empty exactly while a write is under way. */
    uint64_t offset;       /* Where `writing` goes in the file. */
};

static void on_closed(uv_fs_t *operation)
{
    uv_fs_req_cleanup(operation);
    free(operation);
}

void body_close_file(uv_loop_t *loop, int fd)
{
    uv_fs_close(loop, alloc_zeroed(1, sizeof(uv_fs_t)), fd, on_closed);
}

static void spill_close(struct spill *spill, uv_loop_t *loop)
{
    body_close_file(loop, spill->fd);
    buffer_fini(&spill->writing);
    free(spill);
}

/* Runs on the thread pool. */
static void write_piece(uv_work_t *work)
{
    struct spill *spill = (struct spill *)work;
    spill->error = body_write_file(spill->fd, buffer_bytes(&spill->writing), spill->offset);
}

static void on_written(uv_work_t *work, int status);

/* Has the thread pool write the body's buffered bytes to its file. */
static void start_write(struct body *body)
{
    body->spill->offset = body->size - buffer_size(&body->memory);
    buffer_swap(&body->spill->writing, &body->memory);
    uv_queue_work(body->pool->loop, &body->spill->work, write_piece, on_written);
}

static void on_written(uv_work_t *work, int status)
{
    struct spill *spill = (struct spill *)work;
    struct body *body = spill->body;

    if (!body) {
        spill_close(spill, work->loop);
        return;
    }
    body->error = status ? status : spill->error;
    buffer_consume(&spill->writing, buffer_size(&spill->writing));
    if (!body->error && buffer_size(&body->memory)) {
        start_write(body);
    } else {
        buffer_fini(&spill->writing);
        buffer_fini(&body->memory);
    }
    body->on_written(body);
}

const char *body_folder(void)
{
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : "/tmp";
}

int body_open_file(struct body_pool *pool)
{
    if (pool->descriptors_max && pool->descriptors >= pool->descriptors_max)
        return UV_EMFILE;

    char *path = alloc_format("%s/hotdesk-body-XXXXXX", body_folder());
    int fd = mkostemp(path, O_CLOEXEC);
    if (fd < 0) {
        fd = -errno;
    } else {
        unlink(path);
        pool->descriptors++;
    }
    free(path);
    return fd;
}

int body_write_file(int fd, struct bytes bytes, uint64_t offset)
{
    for (size_t done = 0; done < bytes.size;) {
        ssize_t written = pwrite(fd, bytes.data + done, bytes.size - done, (off_t)(offset + done));
        if (written <= 0)
            return written ? -errno : -ENOSPC;
        done += (size_t)written;
    }
    return 0;
}

static bool may_stay_in_memory(const struct store *store, uint64_t size)
{
    return size <= BODY_TINY_BYTES || (size <= BODY_SMALL_BYTES && !store_is_nearly_full(store)) ||
           (size <= BODY_MEMORY_BYTES_MAX && !store_is_crowded(store));
}

static void spill_if_large(struct body *body)
{
    uint64_t size = units_max(body->size, body->declared_size);

    if (may_stay_in_memory(body->pool->store, size) || body->spill || body->error)
        return;

    int fd = body_open_file(body->pool);
    if (fd < 0) {
        body->error = size > BODY_SMALL_BYTES ? fd : 0; /* A small body needs no file. */
        return;
    }
    body->spill = alloc_zeroed(1, sizeof *body->spill);
    body->spill->body = body;
    body->spill->fd = fd;
}

void body_expect(struct body *body, uint64_t size)
{
    body->declared_size = size;
    spill_if_large(body);
}

void body_add(struct body *body, struct bytes bytes)
{
    body->size += bytes.size;
    spill_if_large(body);
    if (body->error)
        return;

    buffer_add(&body->memory, bytes);
    struct bytes unwritten = buffer_bytes(&body->memory);
    if (!body->spill || body_is_writing(body) || !unwritten.size)
        return;
    if (store_is_nearly_full(body->pool->store)) {
        body->error = body_write_file(body->spill->fd, unwritten, body->size - unwritten.size);
        buffer_fini(&body->memory);
    } else {
        start_write(body);
    }
}

void body_clear(struct body *body)
{
    body->pool->descriptors -= body->spill != NULL;
    if (body_is_writing(body))
        body->spill->body = NULL;
    else if (body->spill)
        spill_close(body->spill, body->pool->loop);
    buffer_clear(&body->memory);
    body->spill = NULL;
    body->size = body->declared_size = 0;
    body->error = 0;
}

bool body_is_full(const struct body *body)
{
    return body_is_writing(body) && (buffer_size(&body->memory) >= UNWRITTEN_BYTES_MAX ||
                                     store_is_crowded(body->pool->store));
}

size_t body_memory_bytes(const struct body *body)
{
    return body->memory.end + (body->spill ? body->spill->writing.end : 0);
}

bool body_is_writing(const struct body *body)
{
    return body->spill && buffer_size(&body->spill->writing);
}

int body_file(const struct body *body)
{
    return body->spill ? body->spill->fd : -1;
}
