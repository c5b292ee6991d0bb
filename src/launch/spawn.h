/* Starts fresh processes, and decides their environment: the size of their thread pools, and the
 * GPUs that they see. Each function that returns a `json_t` returns a new object. */
#pragma once

#include "launch/launcher.h"

/* Starts a template's `command`, or else Python, as process_spawn() does. */
struct process *spawn_from_template(const struct template *template, uint64_t gpu_mask);

/* Returns what a template adds to the server's environment, whichever GPUs it is given. */
json_t *spawn_template_env(const struct gpus *gpus, const struct spec_template *spec,
                           uint32_t threads);

/* Returns the variables that show only the GPUs in `gpu_mask`, or none if the mask is empty. GPUs
 * are named by their number in bus order, since some libraries cannot read a UUID there. */
json_t *spawn_gpu_env(const struct gpus *gpus, uint64_t gpu_mask);

/* Whether the user has left the size of thread pools to hotdesk. */
bool spawn_sizes_pools(const struct spec_template *spec);
