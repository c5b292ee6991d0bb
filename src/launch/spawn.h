/* The environment of the processes that the launcher starts: the size of their thread pools, and
 * the GPUs that they see. Each function that returns a `json_t` returns a new object. */
#pragma once

#include "gpu/gpus.h"
#include "spec/spec.h"

#define ENVIRONMENT_VISIBLE_GPUS "CUDA_VISIBLE_DEVICES"

/* Returns what a template adds to the server's environment, whichever GPUs it is given. */
json_t *environment_of_template(const struct gpus *gpus, const struct spec_template *spec,
                                uint32_t threads);

/* Returns the variables that show only the GPUs in `gpu_mask`, or none if the mask is empty. GPUs
 * are named by their number in bus order, since some libraries cannot read a UUID there. */
json_t *environment_of_gpus(const struct gpus *gpus, uint64_t gpu_mask);

/* Returns both together, for a process that is about to start. */
json_t *environment_of_process(const struct gpus *gpus, json_t *template_env, uint64_t gpu_mask);

/* Whether the user has left the size of thread pools to hotdesk. */
bool environment_sizes_pools(const struct spec_template *spec);
