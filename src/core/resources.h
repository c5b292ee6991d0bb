/* Puts a spec's deployments into a plan for this machine, and judges whether they can run on it.
 * Functions that return `char *` return NULL, or a message for the user that the caller frees. */
#pragma once

#include "gpu/gpus.h"
#include "spec/spec.h"

/* What one process of it declares. */
struct plan_resources resources_of(const struct spec_deployment *spec, const struct gpus *gpus);

/* Gives each of the app's deployments its `planned`. */
void resources_add_to_plan(struct plan *plan, struct spec_app *app, const struct gpus *gpus);

/* Copies the driver's latest figures. */
void resources_update_gpus(struct plan *plan, const struct gpus *gpus);

/* Whether these apps could run here together. */
char *resources_check(const struct spec_app *const *apps, size_t count, const struct gpus *gpus);

/* How many GPUs a replica that declares `gpus` sits on. */
uint32_t resources_count_gpus(double gpus);
