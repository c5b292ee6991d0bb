/* Turns what a spec declares into the planner's resources, and checks that they fit here. */
#pragma once

#include "gpu/gpus.h"
#include "spec/spec.h"

/* Returns what one process of the deployment declares. */
struct plan_resources resources_of(const struct spec_deployment *spec, const struct gpus *gpus);

/* Adds the app's deployments to the plan, and sets each one's `planned`. */
void resources_add_to_plan(struct plan *plan, struct spec_app *app, const struct gpus *gpus);

/* Copies the driver's latest figures into the plan. */
void resources_update_gpus(struct plan *plan, const struct gpus *gpus);

/* Checks that the apps could run here together. Returns NULL, or a message to free. */
char *resources_check(const struct spec_app *const *apps, size_t count, const struct gpus *gpus);

/* Returns how many GPUs a replica uses if it declares `gpus`, which may be a fraction. */
uint32_t resources_count_gpus(double gpus);
