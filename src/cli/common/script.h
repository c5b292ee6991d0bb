/* Runs a script that is given as the target. It replaces this process, as under `python`, and
 * starts a server of its own when it asks for one. python/hotdesk/scripts has the rest. */
#pragma once

#include "cli/common/flags.h"

/* Executes Python if the target among `words` is a script, and otherwise returns. The flags of
 * `usage` are checked first, and any other word after the script is passed to the script. */
void script_run_if_target(const struct usage *usage, int count, char **words);

/* If a script started this process, arranges for SIGTERM when the script exits. */
void script_follow_parent(void);
