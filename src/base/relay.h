/* Stands between child processes and our standard output and error, so that a reader there that
 * stalls or dies neither blocks a child nor fails its writes.
 *
 * Children write to a pipe, or to a pseudo-terminal if ours is a terminal, and a thread empties it
 * into a sink. A regular file has no reader to wait for, so children write to that directly. */
#pragma once

void relay_start(void);

/* What a child is to have as STDOUT_FILENO or STDERR_FILENO. With no relay, that is `fd` itself. */
int relay_child_fd(int fd);

/* Call it once the children have gone. It passes on what they left, as far as sink_free() waits. */
void relay_stop(void);
