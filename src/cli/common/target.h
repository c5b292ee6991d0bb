/* The command line of `run`, `check`, `deploy` and `balancer`: a target, its arguments, and the
 * flags of the settings table. */
#pragma once

#include "cli/common/flags.h"
#include "spec/settings.h"

/* Fills in `settings`, which settings_fini() frees, or exits as flags_parse() does. `extras` are
 * the command's own flags. */
void target_parse(struct settings *settings, const char *command, const char *about,
                  const struct flag *extras, size_t extra_count, int count, char **words);
