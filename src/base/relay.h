/* Forwards the output of child processes to our standard output and error, so that a reader that
 * stalls or dies neither blocks a child nor fails its writes.
 *
 * Children write to a pipe, or to a pseudo-terminal if ours is a terminal, and a thread empties it
 * into a sink. A regular file has no reader to wait for, so children write to that directly. */
#pragma once

void relay_start(void);

/* Returns the descriptor that a child gets as `fd` (1 or 2). With no relay, that is `fd` itself. */
int relay_child_fd(int fd);

/* Forwards the remaining output, within sink_free()'s time limit. Call it after children exit. */
void relay_stop(void);
