#include "launch/spawn.h"

#include "base/alloc.h"
#include "machine/visible.h"

#include <stdlib.h>

/* OpenBLAS, MKL and numexpr fall back on the first. */
static const char *const pool_sizes[] = {"OMP_NUM_THREADS", "RAYON_NUM_THREADS",
                                         "TF_NUM_INTRAOP_THREADS"};

static bool is_set(json_t *env, const char *name)
{
    return json_object_get(env, name) || getenv(name);
}

bool environment_sizes_pools(const struct spec_template *spec)
{
    return !is_set(spec->env, pool_sizes[0]);
}

json_t *environment_of_template(const struct gpus *gpus, const struct spec_template *spec,
                                uint32_t threads)
{
    json_t *env = json_copy(spec->env);

    for (size_t i = 0; i < COUNT_OF(pool_sizes) && environment_sizes_pools(spec); i++)
        if (!is_set(env, pool_sizes[i]))
            json_object_set_new(env, pool_sizes[i], json_sprintf("%u", threads));
    /* Left unset on a machine with no GPU, so that a template made before the app was known to want
     * none has the same environment, and can be reused. */
    if (spec->gpus == 0 && !json_object_get(env, ENVIRONMENT_VISIBLE_GPUS) &&
        (gpus->count || visible_may_have_others()))
        json_object_set_new(env, ENVIRONMENT_VISIBLE_GPUS, json_string(""));
    return env;
}

json_t *environment_of_gpus(const struct gpus *gpus, uint64_t gpu_mask)
{
    if (!gpu_mask)
        return json_object();

    char *numbers = alloc_string("");
    for (unsigned i = 0; i < gpus->count; i++)
        if (gpu_mask >> i & 1)
            alloc_replace(&numbers, alloc_format("%s%s%u", numbers, *numbers ? "," : "",
                                                 gpus->devices[i].number));
    json_t *env =
        json_pack("{ss ss}", ENVIRONMENT_VISIBLE_GPUS, numbers, "CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    free(numbers);
    return env;
}

json_t *environment_of_process(const struct gpus *gpus, json_t *template_env, uint64_t gpu_mask)
{
    json_t *env = json_copy(template_env);

    /* A process with no seat would inherit the server's list of GPUs, which may hold UUIDs. */
    if (!gpu_mask && getenv(ENVIRONMENT_VISIBLE_GPUS) &&
        !json_object_get(env, ENVIRONMENT_VISIBLE_GPUS))
        gpu_mask = plan_mask_of_all(gpus->count);
    json_object_update_new(env, environment_of_gpus(gpus, gpu_mask));
    return env;
}
