#include "launch/device_env.h"

#include "base/alloc.h"

#include <stdlib.h>

json_t *device_env_new(const struct gpus *gpus, uint64_t gpu_mask)
{
    if (!gpu_mask)
        return json_object();

    char *numbers = alloc_string("");
    for (unsigned i = 0; i < gpus->count; i++)
        if (gpu_mask >> i & 1)
            alloc_replace(&numbers, alloc_format("%s%s%u", numbers, *numbers ? "," : "",
                                                 gpus->devices[i].number));
    json_t *env =
        json_pack("{ss ss}", DEVICE_ENV_VISIBLE, numbers, "CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    free(numbers);
    return env;
}
