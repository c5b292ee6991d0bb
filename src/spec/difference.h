/* How a new spec differs from the one that is running. */
#pragma once

#include "spec/spec.h"

/* False if it differs only in counts, scaling, limits that the core enforces, and live settings. */
bool difference_needs_restart(const struct spec_app *running, const struct spec_app *wanted);

/* For two that need no restart: whether they differ at all. */
bool difference_in_tuning(const struct spec_app *running, const struct spec_app *wanted);

/* Appends a sentence for each setting that `wanted` gives, and that only a new server can take. */
void difference_list_fixed(const struct spec *running, const struct spec *wanted, json_t *warnings);
