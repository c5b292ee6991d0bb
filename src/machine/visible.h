/* Which GPUs CUDA_VISIBLE_DEVICES leaves to this process, by CUDA's rules.
 *
 * The variable lists indices, or prefixes of UUIDs, and ends at the first entry that does not name
 * exactly one device. Naming a device twice hides them all. */
#pragma once

#include "machine/nvml.h"

struct visible {
    struct nvml_device *devices[NVML_DEVICES_MAX]; /* The usable ones, in the order named. */
    unsigned count;
    const struct nvml_device *unusable; /* The first unusable one that was named, or NULL. */
};

/* Numbers the devices, and fills in `visible`. `mask` and `order` are CUDA_VISIBLE_DEVICES and
 * CUDA_DEVICE_ORDER, or NULL. CUDA must be loaded and not yet started, since this may fork, and may
 * then start it. Returns NULL, or why no GPU is visible, which the caller frees. */
char *visible_choose(struct visible *visible, struct nvml *nvml, const char *mask,
                     const char *order);

/* Whether a framework might find a GPU although we can use none, such as MIG or AMD's. */
bool visible_may_have_others(void);
