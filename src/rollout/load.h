/* From a target to a spec: has the target read, and then each of its apps imported and described.
 * The owner looks at `state` before the loop sleeps. A loader has one load at a time. */
#pragma once

#include "core/loader.h"

enum load_state {
    LOAD_READING,
    LOAD_READ, /* The spec has its manifest. Call load_import() once load_can_import(). */
    LOAD_IMPORTING,
    LOAD_DONE,
    LOAD_FAILED,
};

struct load {
    enum load_state state;
    struct loader *loader;
    const struct settings *settings;
    struct spec spec;
    char *error; /* For LOAD_FAILED. */
    bool ran_out_of_gpu_memory;

    struct process *reader;
    struct import *imports; /* One for each app. */
    size_t importing, imported;
};

/* `manifest` is NULL to have the settings' target read. */
void load_init(struct load *load, struct loader *loader, const struct settings *settings,
               json_t *manifest);

/* Skips an app that has been given a description already. */
void load_import(struct load *load);

static inline bool load_can_import(const struct load *load)
{
    return load->state == LOAD_READ && load->loader->gpus.is_known;
}

/* Ends what it has started, except the templates that deployments have taken. */
void load_fini(struct load *load);
