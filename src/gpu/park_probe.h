/* Finds out whether parking works here, by parking and waking a test process that has a context.
 *
 * A driver may have the calls, accept a lock, and still fail the checkpoint, so only a real one
 * tells. The process is an ordinary client, so its bytes are neither a replica's nor foreign, and
 * it shows whether the driver has figures by pid. No replica starts on its GPU until it has exited.
 *
 * A refusal by the driver, or a hang, rules parking out. Other failures are retried with backoff:
 * no room, no context, a helper that died. */
#pragma once

#include "gpu/gpus.h"

/* Begins an attempt if one is due, and some GPU is quiet and has room. It calls nothing back. */
void park_probe_begin_if_due(struct gpus *gpus);
