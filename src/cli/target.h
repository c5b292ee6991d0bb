/* The command line that `run` and `check` share, so that one can be swapped for the other. */
#pragma once

#include "cli/flags.h"
#include "server/settings.h"

/* `extra` is a further flag, or NULL. Exits as flags_parse() does. Release `arguments` after. */
void target_parse(struct settings *settings, const char *command, const char *about,
                  const struct flag *extra, int count, char **words);
