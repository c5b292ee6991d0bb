/* A request's body: in memory while it is small, otherwise in an unlinked file in $TMPDIR.
 *
 * The file is written on libuv's thread pool, so a slow disk stalls only this upload: stop adding
 * while body_is_full(), and wait for `on_written`. But while the store is nearly full it is
 * written at once, since data that waits for the pool would get other requests refused. */
#pragma once

#include "base/buffer.h"
#include "http/store.h"

#include <uv.h>

enum {
    BODY_MEMORY_BYTES_MAX = 4 << 20,
    BODY_SMALL_BYTES = 64 << 10, /* The largest body in memory while store_is_crowded(). */
    BODY_TINY_BYTES = 8 << 10,   /* The largest body in memory while store_is_nearly_full(). */
};

/* What the bodies of one listener share. */
struct body_pool {
    uv_loop_t *loop;
    struct store *store;
    uint64_t body_bytes_max;
    const char *size_advice; /* A sentence for the 413; or NULL. */
    /* Counts open body and reply files, and the listener's connections. A max of 0 is no limit. */
    size_t descriptors, descriptors_max;
};

/* A request's body. To initialise it, set `pool` and `on_written`, and zero the rest. */
struct body {
    struct body_pool *pool;
    void (*on_written)(struct body *body);
    uint64_t size, declared_size; /* `declared_size` is 0 for a chunked body. */
    struct buffer memory;         /* The whole body; once spilled, the unwritten part. */
    struct spill *spill;
    int error; /* A negative errno once the file has failed. */
};

const char *body_folder(void);

/* Returns an unlinked file, which counts among the pool's descriptors, or a negative errno. */
int body_open_file(struct body_pool *pool);

/* Closes a file on the thread pool, since freeing its pages would stall the loop. */
void body_close_file(uv_loop_t *loop, int fd);

/* Writes all of `bytes` to a file, on this thread. Returns 0 or a negative errno. */
int body_write_file(int fd, struct bytes bytes, uint64_t offset);

/* Empties the body for the next request. The caller frees `memory` after the last request. */
void body_clear(struct body *body);

/* Declares the size, so that a large body never passes through memory whole. */
void body_expect(struct body *body, uint64_t size);
void body_add(struct body *body, struct bytes bytes);

bool body_is_full(const struct body *body);
bool body_is_writing(const struct body *body);

size_t body_memory_bytes(const struct body *body);

/* Returns the file, which is borrowed, or -1 if the body is in memory. */
int body_file(const struct body *body);
