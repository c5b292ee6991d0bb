#include "launch/environment.h"

#include "base/log.h"
#include "launch/device_env.h"
#include "machine/visible.h"

#include <stdlib.h>

/* With the working folder on the path, a user's queue.py could stand in for the library's. */
#define PYTHON_MAIN                                                                                \
    "import sys; sys.path[:] = filter(None, sys.path); "                                           \
    "from hotdesk._worker_main import main; main()"

#define LOG_FORMAT_VARIABLE "_HOTDESK_LOG_FORMAT" /* For python/hotdesk/base/output.py. */

struct process *interpreter_start(struct templates *templates, const char *role, const char *folder,
                                  json_t *env)
{
    json_t *argv =
        json_pack("[ssss s*]", templates->settings->python, "-c", PYTHON_MAIN, role, folder);
    json_t *all = env ? json_copy(env) : json_object();

    json_object_set_new(all, LOG_FORMAT_VARIABLE, json_string(log_is_json() ? "json" : "text"));
    struct process *process = process_spawn(templates->processes, argv, all);
    json_decref(all);
    return process;
}

static bool is_set(json_t *env, const char *name)
{
    return json_object_get(env, name) || getenv(name);
}

bool interpreter_sizes_pools(const struct spec_template *spec)
{
    return !is_set(spec->env, "OMP_NUM_THREADS");
}

json_t *interpreter_environment(const struct templates *templates, const struct spec_template *spec,
                                uint32_t threads)
{
    /* OpenBLAS, MKL and numexpr fall back on the first. */
    static const char *const pools[] = {"OMP_NUM_THREADS", "RAYON_NUM_THREADS",
                                        "TF_NUM_INTRAOP_THREADS"};
    json_t *env = json_copy(spec->env);

    if (!is_set(env, pools[0]))
        for (size_t i = 0; i < COUNT_OF(pools); i++)
            if (!is_set(env, pools[i]))
                json_object_set_new(env, pools[i], json_sprintf("%u", threads));
    /* With none to hide, an import made before we knew that it wants none is as good as any. */
    if (spec->gpus == 0 && !json_object_get(env, DEVICE_ENV_VISIBLE) &&
        (templates->gpus->count || visible_may_have_others()))
        json_object_set_new(env, DEVICE_ENV_VISIBLE, json_string(""));
    return env;
}

unsigned interpreter_count_gpus(const struct templates *templates, const struct spec_template *spec,
                                unsigned seated_on)
{
    return seated_on || spec->gpus == 0 ? seated_on : templates->gpus->count;
}

struct process *interpreter_start_worker(struct template *template, uint64_t gpu_mask)
{
    const struct gpus *gpus = template->templates->gpus;
    json_t *env = json_copy(template->env);

    /* With no seat, it would inherit our list of GPUs, which may hold UUIDs. */
    if (!gpu_mask && getenv(DEVICE_ENV_VISIBLE) && !json_object_get(env, DEVICE_ENV_VISIBLE))
        gpu_mask = plan_mask_of_all(gpus->count);
    json_object_update_new(env, device_env_new(gpus, gpu_mask));
    struct process *process =
        interpreter_start(template->templates, "worker", template->folder, env);
    json_decref(env);
    return process;
}
