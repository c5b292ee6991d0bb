#include "launch/spawn.h"

#include "base/alloc.h"
#include "base/log.h"
#include "launch/template.h"
#include "machine/visible.h"

#include <stdlib.h>

/* With the working folder on the path, a user's queue.py could shadow the standard library's. */
#define PYTHON_MAIN                                                                                \
    "import sys; sys.path[:] = filter(None, sys.path); "                                           \
    "from hotdesk._worker_main import main; main()"

#define LOG_FORMAT_VARIABLE "_HOTDESK_LOG_FORMAT" /* For python/hotdesk/base/output.py. */
#define VISIBLE_GPUS "CUDA_VISIBLE_DEVICES"

/* OpenBLAS, MKL and numexpr fall back on OMP_NUM_THREADS. */
static const char *const pool_sizes[] = {"OMP_NUM_THREADS", "RAYON_NUM_THREADS",
                                         "TF_NUM_INTRAOP_THREADS"};

static bool is_set(json_t *env, const char *name)
{
    return json_object_get(env, name) || getenv(name);
}

bool spawn_sizes_pools(const struct spec_template *spec)
{
    return !is_set(spec->env, pool_sizes[0]);
}

json_t *spawn_template_env(const struct gpus *gpus, const struct spec_template *spec,
                           uint32_t threads)
{
    json_t *env = json_copy(spec->env);

    for (size_t i = 0; i < COUNT_OF(pool_sizes) && spawn_sizes_pools(spec); i++)
        if (!is_set(env, pool_sizes[i]))
            json_object_set_new(env, pool_sizes[i], json_sprintf("%u", threads));
    /* Hide the GPUs from code that wants none. The variable stays unset if there is no GPU, so that
     * a template made before the app was described has the same environment, and can be reused. */
    if (spec->gpus == 0 && !json_object_get(env, VISIBLE_GPUS) &&
        (gpus->count || visible_may_have_others()))
        json_object_set_new(env, VISIBLE_GPUS, json_string(""));
    return env;
}

json_t *spawn_gpu_env(const struct gpus *gpus, uint64_t gpu_mask)
{
    if (!gpu_mask)
        return json_object();

    char *numbers = alloc_string("");
    for (unsigned i = 0; i < gpus->count; i++)
        if (gpu_mask >> i & 1)
            alloc_replace(&numbers, alloc_format("%s%s%u", numbers, *numbers ? "," : "",
                                                 gpus->devices[i].number));
    json_t *env = json_pack("{ss ss}", VISIBLE_GPUS, numbers, "CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    free(numbers);
    return env;
}

/* Starts hotdesk's Python as a "worker" or a "reader". Frees `env`. `folder` may be NULL. */
static struct process *spawn_python(struct launcher *launcher, const char *role, const char *folder,
                                    json_t *env)
{
    json_t *argv =
        json_pack("[ssss s*]", launcher->settings->python, "-c", PYTHON_MAIN, role, folder);

    json_object_set_new(env, LOG_FORMAT_VARIABLE, json_string(log_is_json() ? "json" : "text"));
    return process_spawn(launcher->processes, NULL, argv, env);
}

struct process *spawn_from_template(const struct template *template, uint64_t gpu_mask)
{
    struct launcher *launcher = template->launcher;
    json_t *env = json_copy(template->env), *command = json_incref(template->spec.command);

    /* With no seat, list all GPUs by number: the server's inherited list may hold UUIDs. */
    if (!gpu_mask && getenv(VISIBLE_GPUS) && !json_object_get(env, VISIBLE_GPUS))
        gpu_mask = plan_mask_of_all(launcher->gpus->count);
    json_object_update_new(env, spawn_gpu_env(launcher->gpus, gpu_mask));
    return command ? process_spawn(launcher->processes, template->folder, command, env)
                   : spawn_python(launcher, "worker", template->folder, env);
}

struct process *launcher_start_reader(struct launcher *launcher, const struct settings *settings)
{
    const char *gpus = settings_bool(settings->flags, "no_gpu") ? "" : NULL;
    return spawn_python(launcher, "reader", settings->folder,
                        json_pack("{ss*}", VISIBLE_GPUS, gpus));
}
