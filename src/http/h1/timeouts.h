/* The timeouts of a connection. The listener checks each connection once a second. */
#pragma once

#include "http/h1/connection.h"

#define TIMEOUTS_HEAD_NS SECONDS(30)  /* For the whole head. */
#define TIMEOUTS_STALL_NS SECONDS(60) /* With no byte moving; see progress.h. */
#define TIMEOUTS_LINGER_NS SECONDS(5) /* With no input. */
#define TIMEOUTS_LINGER_MAX_NS SECONDS(60)
#define TIMEOUTS_OVER_LIMIT_NS SECONDS(1)

/* On a nearly full port: how long a client may idle, send headers, or upload below this rate. */
#define TIMEOUTS_CROWDED_NS SECONDS(5)
enum { TIMEOUTS_CROWDED_BYTES_PER_S = 500 };

/* Applies the timeouts. `is_crowded` is limits_is_crowded() from before this pass closed any. */
void timeouts_check(struct connection *connection, bool is_crowded);
