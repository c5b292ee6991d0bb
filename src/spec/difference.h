/* Compares a new spec with the one that is running. The scope of each setting in settings.h says
 * what it takes to change it. */
#pragma once

#include "spec/spec.h"

/* Returns whether the app's replicas must be replaced. */
bool difference_needs_restart(const struct spec_app *running, const struct spec_app *wanted);

/* Returns whether two apps that need no restart differ at all. */
bool difference_in_tuning(const struct spec_app *running, const struct spec_app *wanted);

/* Warns, in `warnings`, of each server setting that `wanted` changes: those need a new server. */
void difference_list_fixed(const struct spec *running, const struct spec *wanted, json_t *warnings);
