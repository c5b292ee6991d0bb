/* The command line of the commands that take a target, so that one can be swapped for another. */
#pragma once

#include "cli/flags.h"
#include "server/loading/settings.h"

/* `extras` are further flags. Exits as flags_parse() does. Release `arguments` after. */
void target_parse(struct settings *settings, const char *command, const char *about,
                  const struct flag *extras, size_t extra_count, int count, char **words);
