/* The command line of the commands that take a target, so that one can be swapped for another. */
#pragma once

#include "cli/common/flags.h"
#include "spec/settings.h"

/* `extras` are further flags. Exits as flags_parse() does. Release `arguments` after. */
void target_parse(struct settings *settings, const char *command, const char *about,
                  const struct flag *extras, size_t extra_count, int count, char **words);
