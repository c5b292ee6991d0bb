/* Imports a target without serving it, for commands that print something about it. */
#pragma once

#include "rollout/load.h"

#include <stdio.h>

/* `out` is the real standard output. Returns false, having logged why, if the command fails. */
typedef bool preview_print(struct load *load, FILE *out, void *context);

/* Loads the target, calls `print`, and returns the exit status. */
int preview(const struct settings *settings, preview_print *print, void *context);
