/* Lines on their way to a descriptor that may be slow, such as a pipe that no one reads.
 *
 * A thread of its own does the writing, so sink_write() never blocks. Once SINK_BYTES_MAX are
 * waiting, further lines are dropped, and a line in their place says how many. */
#pragma once

#include "base/bytes.h"

#include <pthread.h>

enum { SINK_BYTES_MAX = 4 << 20 };

struct sink *sink_new(int fd);

void sink_write(struct sink *sink, struct bytes lines);

/* Waits for what is unwritten while the reader takes some each second, and 10 s at most. */
void sink_free(struct sink *sink);

/* Starts a thread that takes no signals, or else exits. */
pthread_t sink_start_thread(void *(*body)(void *), void *argument);
