/* A script as the target. It runs in this process, as under `python`, and starts a server of its
 * own when it asks for one. python/hotdesk/scripts has the rest. */
#pragma once

#include "cli/common/flags.h"

/* Becomes Python if the target among `words` is a script, and otherwise returns. The flags of
 * `usage` are checked first, and any other word after the script is left to it. */
void script_run_if_target(const struct usage *usage, int count, char **words);

/* If a script has started this process, its end stops this one as SIGTERM would. */
void script_follow_parent(void);
