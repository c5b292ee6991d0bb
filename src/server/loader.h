/* From a target to a spec: has the target read, and then each of its apps imported and described.
 * What goes wrong is logged here. The owner looks at `state` before the loop sleeps.
 *
 * It owns the keeper, the GPUs, the templates and the plan, which outlast the loading. Its memory
 * must outlive the loop. */
#pragma once

#include "server/template.h"

enum loader_state {
    LOADER_READING,
    LOADER_READ, /* The spec has its outline. Call loader_import() once loader_can_import(). */
    LOADER_IMPORTING,
    LOADER_DONE,
    LOADER_FAILED, /* Also from LOADER_DONE, if the keeper is lost. */
};

struct loader {
    enum loader_state state;
    const struct settings *settings;
    struct spec spec;
    struct processes processes;
    struct gpus gpus;
    struct templates templates;
    struct plan plan;

    struct process *reader;
    struct import *imports; /* One for each app. */
    size_t importing, imported;
};

/* Returns 0, or an error that has been logged, after which there is nothing to finish. */
int loader_init(struct loader *loader, uv_loop_t *loop, const struct settings *settings);
void loader_import(struct loader *loader);

static inline bool loader_can_import(const struct loader *loader)
{
    return loader->state == LOADER_READ && loader->gpus.is_known;
}

/* Kills every process. */
void loader_fini(struct loader *loader);
