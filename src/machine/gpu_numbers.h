/* The number that selects each GPU in CUDA_VISIBLE_DEVICES, with CUDA_DEVICE_ORDER=PCI_BUS_ID.
 *
 * On most machines that is NVML's index. Where it may not be, because a device is refused, lost or
 * flawed, or NVML's order is not that of the bus, CUDA is asked. That takes as long as cuInit. */
#pragma once

#include "machine/nvml.h"

/* Sets each device's `number`, and gives a flaw to any that no number selects. CUDA must be loaded
 * and not yet started, since this forks. */
void numbers_assign(struct nvml *nvml);
