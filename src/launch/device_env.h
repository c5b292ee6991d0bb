/* The environment variables that tell a process which GPUs it has.
 *
 * They name GPUs by number, since some libraries cannot read a UUID there. The numbers are
 * those that CUDA gives when it is told to count along the bus. */
#pragma once

#include "gpu/gpus.h"

#define DEVICE_ENV_VISIBLE "CUDA_VISIBLE_DEVICES"

/* A new object that shows the GPUs in `gpu_mask`, in the order of `gpus->devices`. It is empty if
 * the mask is. */
json_t *device_env_new(const struct gpus *gpus, uint64_t gpu_mask);
