#include "server/loader.h"

#include "base/alloc.h"
#include "base/log.h"
#include "machine/cores.h"
#include "policy/threads.h"

#include <stdlib.h>

/* More at once would only share the cores, and add up their memory. */
enum { IMPORTS_AT_ONCE_MIN = 4 };

struct import {
    struct loader *loader;
    struct spec_app *app;
    bool was_misjudged;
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

static void on_described(void *context, json_t *message, const char *error);

static void describe(struct import *import)
{
    struct loader *loader = import->loader;
    const struct settings *settings = loader->settings;
    double replicas = setting_or(settings->replicas, 1);
    struct threads_claim claim = {.cpus = import->app->guess.cpus, .replicas = (uint32_t)replicas};

    threads_share(&claim, 1, loader->cores);
    templates_describe(&loader->templates, import->app, claim.threads, on_described, import);
}

static void import_more(struct loader *loader)
{
    size_t at_once = units_max(IMPORTS_AT_ONCE_MIN, (uint64_t)loader->cores);

    while (loader->state == LOADER_IMPORTING && loader->next_import < loader->spec.app_count &&
           loader->next_import - loader->imported < at_once)
        describe(&loader->imports[loader->next_import++]);
}

static void on_described(void *context, json_t *message, const char *error)
{
    struct import *import = context;
    struct loader *loader = import->loader;
    struct spec *spec = &loader->spec;
    struct spec_app *app = import->app;
    json_t *better_guess = json_object_get(message, "template");

    if (better_guess && import->was_misjudged)
        error = "it is not a Ray Serve app, yet it imports ray.serve. Name a bound deployment";
    if (loader->state == LOADER_FAILED)
        return;
    if (error) {
        fails(loader, spec->app_count > 1
                          ? alloc_format("cannot load %s: %s", app->name, error)
                          : alloc_format("cannot load %s: %s", loader->settings->target, error));
    } else if (better_guess) {
        import->was_misjudged = true;
        if (!fails(loader, spec_read_guess(spec, app, better_guess)))
            describe(import);
    } else if (!fails(loader, spec_read_app(spec, app, json_object_get(message, "app"),
                                            loader->settings))) {
        if (++loader->imported < spec->app_count)
            import_more(loader);
        else if (!fails(loader, spec_finish(spec, loader->cores)))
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

    (void)op;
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
    json_t *order =
        json_pack("{ss s{ss sO ss ss? ss?}}", "op", "read", "target", "text", settings->target,
                  "arguments", settings->arguments, "app_dir", app_dir, "name", settings->name,
                  "route_prefix", settings->route_prefix);
    free(app_dir);
    if (!order)
        return alloc_string("the target, a flag or the folder's path is not UTF-8. Rename it");

    loader->reader = templates_spawn_python(&loader->templates, "reader", NULL);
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
    *loader = (struct loader){.settings = settings,
                              .cores = setting_or(settings->cpus, cores_available())};
    int error = processes_start(&loader->processes, loop, on_keeper_lost);
    if (error) {
        log_error("cannot start the keeper process: %s", uv_strerror(error));
        return error;
    }
    templates_init(&loader->templates, &loader->processes, settings);
    fails(loader, start_reader(loader));
    return 0;
}

void loader_fini(struct loader *loader)
{
    templates_fini(&loader->templates);
    processes_stop(&loader->processes);
    spec_fini(&loader->spec);
    free(loader->imports);
}
