/* A request's body: in memory while it is small, otherwise in an unlinked file in $TMPDIR.
 *
 * The file is written on libuv's thread pool, so a slow disk stalls only this upload: stop adding
 * while body_is_full(), and wait for `on_written`. But while the store is short of memory it is
 * written at once, since what a burst leaves waiting for the pool would get others refused. */
#pragma once

#include "base/buffer.h"
#include "http/store.h"

#include <uv.h>

enum {
    BODY_MEMORY_BYTES_MAX = 4 << 20,
    BODY_SMALL_BYTES = 64 << 10, /* Only these stay in memory once the store is crowded, */
    BODY_TINY_BYTES = 8 << 10,   /* and only these once it is short. */
};

/* What the bodies of one listener account. */
struct body_pool {
    uv_loop_t *loop;
    struct store *store;
    uint64_t body_bytes_max;
    const char *size_advice; /* A sentence for those who pass that; or NULL. */
    /* Those of the files, and whatever else the owner counts. With a limit of 0 there is none. */
    size_t descriptors, descriptors_max;
};

struct body {
    struct body_pool *pool;
    void (*on_written)(struct body *body);
    uint64_t size, declared_size; /* The second is 0 for a body in chunks. */
    struct buffer memory;         /* All of it; or, once spilled, what is yet to be written. */
    struct spill *spill;
    int error; /* A negative errno once the file has failed. */
};

const char *body_folder(void);

/* Returns an unlinked file, which counts among the pool's descriptors, or a negative errno. */
int body_open_file(struct body_pool *pool);

/* Writes all of `bytes` there, on this thread. Returns 0 or a negative errno. */
int body_write_file(int fd, struct bytes bytes, uint64_t offset);

void body_init(struct body *body, struct body_pool *pool, void (*on_written)(struct body *));

/* Releases the contents, and makes it ready for the next request. */
void body_clear(struct body *body);
void body_fini(struct body *body);

/* Says how much is coming, so that a large body never passes through memory whole. */
void body_expect(struct body *body, uint64_t size);
void body_add(struct body *body, struct bytes bytes);

bool body_is_full(const struct body *body);
bool body_is_writing(const struct body *body);

size_t body_memory_bytes(const struct body *body);

/* The file, which is borrowed, or -1 if the body is in memory. */
int body_fd(const struct body *body);
