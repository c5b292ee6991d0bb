#include "core/loader.h"

#include "base/log.h"
#include "core/resources.h"

#include <stdlib.h>

static void on_supervisor_lost(struct processes *processes)
{
    log_error("the keeper process was killed, and every replica with it. Start again");
    CONTAINER_OF(processes, struct loader, processes)->is_broken = true;
}

int loader_init(struct loader *loader, uv_loop_t *loop, const struct settings *settings)
{
    *loader = (struct loader){.settings = settings};
    int error = processes_start(&loader->processes, loop, on_supervisor_lost);
    if (error) {
        log_error("cannot start the keeper process: %s", uv_strerror(error));
        return error;
    }
    plan_init(&loader->plan);
    templates_init(&loader->templates, &loader->processes, &loader->gpus, settings);
    gpus_init(&loader->gpus, &loader->processes);
    return 0;
}

void loader_configure(struct loader *loader, json_t *manifest)
{
    json_t *bare = json_copy(manifest);

    json_object_set_new(bare, "apps", json_array());
    free(spec_read_manifest(&loader->spec, bare, loader->settings));
    json_decref(bare);

    if (loader->spec.logs_json)
        log_use_json();
    loader->plan.cores = loader->spec.cores;
    loader->plan.max_wait_ns = loader->spec.max_wait_ns;
    if (loader->spec.memory_bytes)
        loader->plan.host_budget_bytes = loader->spec.memory_bytes;
    resources_update_gpus(&loader->plan, &loader->gpus);
}

void loader_fini(struct loader *loader)
{
    templates_fini(&loader->templates);
    gpus_fini(&loader->gpus);
    processes_stop(&loader->processes);
    plan_fini(&loader->plan);
    spec_fini(&loader->spec);
}
