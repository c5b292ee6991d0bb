/* Tells a client that reads slowly from one that has stopped.
 *
 * Buffers hide progress. A client's kernel acknowledges nothing more until a large part of its
 * receive buffer is free, and a proxy adds buffers of its own. So a client that seems to have
 * stopped gets, beyond the timeout, the time to read slowly what it has already taken. For a client
 * on this machine, the kernel also says how much it has really read. */
#pragma once

#include "base/units.h"

#include <stdbool.h>

#define PROGRESS_SLOW_BYTES_PER_S KIB(4)
#define PROGRESS_HIDDEN_BYTES_MAX MIB(2)

struct progress {
    uint64_t sent_bytes;   /* All that the owner has written to the socket. */
    uint64_t before_bytes; /* `sent_bytes` when this reply began. */
    uint64_t moved_ms;     /* When the client was last seen to read. */

    uint64_t acked_bytes;
    uint64_t unread_bytes; /* What waits in the client's kernel, if `knows_unread`. */
    bool knows_unread;
};

/* Returns what our kernel has yet to deliver. */
uint64_t progress_undelivered_bytes(int fd);

/* Returns whether the client has stopped reading. Call it periodically while output waits.
 * `queued_bytes` is the part of `sent_bytes` that is still in libuv. */
bool progress_has_stopped(struct progress *progress, int fd, uint64_t queued_bytes,
                          uint64_t timeout_ns, uint64_t now_ms);
