/* When a connection that is not moving is ended. The listener asks about each once a second. */
#pragma once

#include "http/h1/connection.h"

#define TIMEOUTS_HEAD_NS SECONDS(30)  /* For the whole head. */
#define TIMEOUTS_STALL_NS SECONDS(60) /* With no byte moving; see progress.h. */
#define TIMEOUTS_LINGER_NS SECONDS(5) /* Of silence. */
#define TIMEOUTS_LINGER_MAX_NS SECONDS(60)
#define TIMEOUTS_EXCESS_NS SECONDS(1)

/* On a crowded port, this is all the time for being idle, for a head, or for a slower body. */
#define TIMEOUTS_CROWDED_NS SECONDS(5)
enum { TIMEOUTS_CROWDED_BYTES_PER_S = 500 };

/* `is_crowded` is as limits_is_crowded() had it before any connection was closed. */
void timeouts_check(struct connection *connection, bool is_crowded);

/* Whether its client has taken nothing for too long. Ask now and then, since each call looks. */
bool timeouts_reader_has_stopped(struct connection *connection);
