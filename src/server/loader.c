#include "server/loader.h"

#include "base/alloc.h"
#include "base/log.h"
#include "policy/threads.h"
#include "server/needs.h"

#include <stdlib.h>

/* More at once would only share the cores, and add up their memory. */
enum { IMPORTS_AT_ONCE_MIN = 4 };

struct import {
    struct loader *loader;
    struct spec_app *app;
    bool has_begun, was_misjudged;
    bool must_be_alone; /* It ran out of GPU memory beside other imports. */
};

/* Takes `error`, which may be NULL. Returns whether it was not. Only the first is logged. */
static bool fails(struct loader *loader, char *error)
{
    if (!error)
        return false;
    if (loader->state != LOADER_FAILED)
        log_error("%s", error);
    loader->state = LOADER_FAILED;
    free(error);
    return true;
}

/* ---- Importing ---- */

static template_report on_described;

/* The emptiest GPUs; among equals, each app begins at another. */
static uint64_t choose_gpus(const struct import *import)
{
    const struct gpus *gpus = &import->loader->gpus;
    size_t first = (size_t)(import - import->loader->imports);
    uint64_t mask = 0;

    for (uint64_t left = units_min(needs_count_gpus(import->app->guess.gpus), gpus->count); left;
         left--) {
        size_t best = PLAN_GPUS_MAX;
        for (size_t step = 0; step < gpus->count; step++) {
            size_t i = (first + step) % gpus->count;
            if (!(mask >> i & 1) && (best == PLAN_GPUS_MAX ||
                                     gpus->devices[i].free_bytes > gpus->devices[best].free_bytes))
                best = i;
        }
        mask |= best < PLAN_GPUS_MAX ? 1ULL << best : 0;
    }
    return mask;
}

/* What the app would get if each had one deployment. A wrong guess costs a second import. */
static uint32_t guess_threads(const struct import *import)
{
    const struct loader *loader = import->loader;
    const struct spec *spec = &loader->spec;
    uint32_t replicas = (uint32_t)setting_or(loader->settings->replicas, 1);
    struct threads_claim *claims = alloc_zeroed(spec->app_count, sizeof *claims);

    for (size_t i = 0; i < spec->app_count; i++)
        claims[i] = (struct threads_claim){.cpus = spec->apps[i].guess.cpus, .replicas = replicas};
    threads_share(claims, spec->app_count, spec->cores);
    uint32_t threads = claims[import->app - spec->apps].threads;
    free(claims);
    return threads;
}

/* Linear in the number of apps. */
static void describe(struct import *import)
{
    struct loader *loader = import->loader;
    struct spec_app *app = import->app;

    for (size_t i = 0; i < loader->spec.app_count; i++) {
        struct spec_app *other = &loader->spec.apps[i];
        if (other != app && !strcmp(other->guess.module, app->guess.module))
            app->has_twin = true;
    }
    import->has_begun = true;
    loader->importing++;
    templates_describe(&loader->templates, app, guess_threads(import), choose_gpus(import),
                       on_described, import);
}

/* Linear in the number of apps. */
static void import_more(struct loader *loader)
{
    size_t at_once = units_max(IMPORTS_AT_ONCE_MIN, (uint64_t)loader->spec.cores);
    struct import *alone = NULL;

    for (size_t i = 0; i < loader->spec.app_count && loader->state == LOADER_IMPORTING; i++) {
        struct import *import = &loader->imports[i];
        if (!import->has_begun && import->must_be_alone)
            alone = import;
        else if (!import->has_begun && loader->importing < at_once)
            describe(import);
    }
    if (alone && !loader->importing && loader->state == LOADER_IMPORTING)
        describe(alone);
}

static char *hear_description(struct import *import, json_t *message,
                              const struct template_failure *failure)
{
    struct loader *loader = import->loader;
    struct spec *spec = &loader->spec;
    const char *name = spec->app_count > 1 ? import->app->name : loader->settings->target;
    json_t *better_guess = json_object_get(message, "template");

    if (failure && failure->is_gpu_memory && spec->app_count > 1 && !import->must_be_alone) {
        import->must_be_alone = true;
        import->has_begun = false;
        return NULL;
    }
    if (failure && import->app->guess.gpus > 0 && !loader->gpus.count)
        return alloc_format(
            "cannot load %s: %s\nIt asks for a GPU, and there is none: %s. If its code "
            "can run on the CPU, give --no-gpu",
            name, failure->error, loader->gpus.absence);
    if (failure)
        return alloc_format("cannot load %s: %s", name, failure->error);
    if (better_guess && import->was_misjudged)
        return alloc_format("cannot load %s: it is not a Ray Serve app, yet it imports ray.serve. "
                            "Name a bound deployment",
                            name);
    if (better_guess) {
        import->was_misjudged = true;
        import->has_begun = false;
        return spec_read_guess(spec, import->app, better_guess, loader->settings);
    }
    loader->imported++;
    return spec_read_app(spec, import->app, json_object_get(message, "app"), loader->settings);
}

static void on_described(void *context, json_t *message, const struct template_failure *failure)
{
    struct import *import = context;
    struct loader *loader = import->loader;

    loader->importing--;
    if (loader->state == LOADER_FAILED || fails(loader, hear_description(import, message, failure)))
        return;
    /* What an import has put on a GPU has no seat, and could keep the others from theirs. */
    if (loader->spec.app_count > 1)
        templates_drop_spares(&loader->templates, true);
    if (loader->imported < loader->spec.app_count) {
        import_more(loader);
    } else if (!fails(loader, spec_finish(&loader->spec))) {
        needs_add_to_plan(&loader->plan, &loader->spec, &loader->gpus);
        loader->state = LOADER_DONE;
    }
}

void loader_import(struct loader *loader)
{
    loader->state = LOADER_IMPORTING;
    loader->imports = alloc_zeroed(loader->spec.app_count, sizeof *loader->imports);
    for (size_t i = 0; i < loader->spec.app_count; i++)
        loader->imports[i] = (struct import){.loader = loader, .app = &loader->spec.apps[i]};
    import_more(loader);
}

/* ---- Reading ---- */

static void on_reader_control(void *owner, const char *op, json_t *message)
{
    struct loader *loader = owner;
    const char *error = json_string_value(json_object_get(message, "error"));

    if (!strcmp(op, "hello"))
        return;
    process_abandon(loader->reader);
    loader->reader = NULL;
    if (!fails(loader, error ? alloc_string(error)
                             : spec_read_outline(&loader->spec, message, loader->settings)))
        loader->state = LOADER_READ;
}

static void on_reader_exit(void *owner, const char *how)
{
    struct loader *loader = owner;

    loader->reader = NULL;
    fails(loader, alloc_format("cannot read %s: %s %s", loader->settings->target,
                               loader->settings->python, how));
}

static char *start_reader(struct loader *loader)
{
    static const struct process_events events = {on_reader_control, NULL, on_reader_exit};
    const struct settings *settings = loader->settings;
    const char *folder = settings->app_dir ? settings->app_dir : ".";

    char *app_dir = realpath(folder, NULL);
    if (!app_dir)
        return alloc_format("cannot use the folder %s: %s. Check --app-dir", folder,
                            strerror(errno));
    json_t *order = json_pack("{ss s{ss sO ss sb ss? ss?}}", "op", "read", "target", "text",
                              settings->target, "arguments", settings->arguments, "app_dir",
                              app_dir, "has_app_dir", settings->app_dir != NULL, "name",
                              settings->name, "route_prefix", settings->route_prefix);
    free(app_dir);
    if (!order)
        return alloc_string("the target, a flag or the folder's path is not UTF-8. Rename it");

    json_t *env = settings->no_gpu ? json_pack("{ss}", "CUDA_VISIBLE_DEVICES", "") : NULL;
    loader->reader = templates_spawn_python(&loader->templates, "reader", env);
    json_decref(env);
    if (!loader->reader) {
        json_decref(order);
        return alloc_format("cannot start %s: %s", settings->python, strerror(errno));
    }
    process_adopt(loader->reader, &events, loader);
    process_tell(loader->reader, order, -1);
    return NULL;
}

static void on_keeper_lost(struct processes *processes)
{
    fails(CONTAINER_OF(processes, struct loader, processes),
          alloc_string("the keeper process was killed, and every replica with it. Start again"));
}

int loader_init(struct loader *loader, uv_loop_t *loop, const struct settings *settings)
{
    *loader = (struct loader){.settings = settings};
    int error = processes_start(&loader->processes, loop, on_keeper_lost);
    if (error) {
        log_error("cannot start the keeper process: %s", uv_strerror(error));
        return error;
    }
    plan_init(&loader->plan);
    templates_init(&loader->templates, &loader->processes, &loader->gpus, settings);
    fails(loader, start_reader(loader));
    gpus_init(&loader->gpus, &loader->processes);
    return 0;
}

void loader_fini(struct loader *loader)
{
    templates_fini(&loader->templates);
    gpus_fini(&loader->gpus);
    processes_stop(&loader->processes);
    plan_fini(&loader->plan);
    spec_fini(&loader->spec);
    free(loader->imports);
}
