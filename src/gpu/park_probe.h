/* Finds out whether parking works here, by parking and waking a test process with only a context.
 *
 * A driver may have the calls, accept a lock, and still fail the checkpoint, so nothing less will
 * do. The process is a client like any other, so its bytes are neither a replica's nor foreign, and
 * it shows whether the driver has figures by pid. No replica starts on its GPU until it has gone.
 *
 * The driver's refusal, or a hang, settles the matter. Anything else is tried again, ever more
 * rarely: no room, no context, a helper that died. */
#pragma once

#include "gpu/gpus.h"

/* Begins an attempt if one is due, and some GPU is quiet and has room. It calls nothing back. */
void park_probe_begin_if_due(struct gpus *gpus);

/* No attempt is to be made. */
void park_probe_rule_out(struct gpus *gpus, const char *why);
