/* Writes lines to a descriptor that may be slow, such as a pipe that no one reads.
 *
 * A thread of its own does the writing, so sink_write() never blocks. Once SINK_BYTES_MAX are
 * waiting, further lines are dropped, and a line in their place says how many. */
#pragma once

#include "base/bytes.h"

#include <pthread.h>

enum { SINK_BYTES_MAX = 4 << 20 };

struct sink *sink_new(int fd);

void sink_write(struct sink *sink, struct bytes lines);

/* Flushes and frees the sink. It gives up after 10 s, or after a second with no progress. */
void sink_free(struct sink *sink);

/* Starts a thread with all signals blocked. Exits the process on failure. */
pthread_t sink_start_thread(void *(*body)(void *), void *argument);
