/* What all apps are loaded with, and into: the keeper, the GPUs, the templates and the plan.
 *
 * Its memory must outlive the loop. */
#pragma once

#include "launch/template.h"

struct loader {
    const struct settings *settings;
    struct spec spec; /* The settings that last as long as the server. It has no apps. */
    struct processes processes;
    struct gpus gpus;
    struct templates templates;
    struct plan plan;

    uint64_t loads; /* So far. */
    bool is_broken; /* The keeper is lost, which has been logged. */
};

/* Returns 0, or an error that has been logged, after which there is nothing to finish. */
int loader_init(struct loader *loader, uv_loop_t *loop, const struct settings *settings);

/* Takes its settings from a manifest that has been read without fault. Call it once. */
void loader_configure(struct loader *loader, json_t *manifest);

/* Kills every process. */
void loader_fini(struct loader *loader);
