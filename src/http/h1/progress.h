/* Tells a client that reads slowly from one that has stopped.
 *
 * Buffers hide progress. A client's kernel acknowledges nothing more until a large part of its
 * receive buffer is free, and a proxy adds buffers of its own. So a client that seems to have
 * stopped gets, beyond the timeout, the time to read slowly what it has already taken. Of a client
 * on this machine, the kernel also says how much it has really read. */
#pragma once

#include "base/units.h"

#include <stdbool.h>

#define PROGRESS_SLOW_BYTES_PER_S KIB(4)
#define PROGRESS_HIDDEN_BYTES_MAX MIB(2)

struct progress {
    uint64_t sent_bytes;   /* The owner adds all that it writes to the socket, */
    uint64_t before_bytes; /* and notes how much of that came before this reply. */
    uint64_t moved_ms;     /* When the client was last seen to take some. */

    uint64_t acked_bytes;
    uint64_t unread_bytes; /* In the client's kernel, if `knows_unread`. */
    bool knows_unread;
};

/* What our kernel has yet to deliver. */
uint64_t progress_undelivered_bytes(int fd);

/* Call it now and then while output waits. `queued_bytes` of `sent_bytes` are not in the kernel. */
bool progress_has_stopped(struct progress *progress, int fd, uint64_t queued_bytes,
                          uint64_t timeout_ns, uint64_t now_ms);
