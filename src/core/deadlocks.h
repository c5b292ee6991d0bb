/* Breaks deadlocks between calls that wait for slots, as policy/queue/deadlock.h finds them.
 *
 * A call names the request that made it in the header `parent`. Only that request's replica knows
 * whether it awaits the answer, so the core fails nothing. It sends the message `deadlock`, and the
 * replica fails the call if so. The planner deals with deadlocks over seats. */
#pragma once

#include "core/deployment.h"

/* Finds deadlocked calls, and notifies a caller. Call it every second or so. While any call that
 * the spec does not declare is unanswered, it visits all of the server's requests. */
void deadlocks_break(struct deployments *deployments, uint64_t now_ns);
