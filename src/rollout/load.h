/* Turns a target into a spec: has a Python process read the target into a manifest, and then has
 * each of its apps imported and described. There are no callbacks: the owner looks at `state`
 * before the loop sleeps. A launcher serves one load at a time. */
#pragma once

#include "launch/launcher.h"

enum load_state {
    LOAD_READING,
    LOAD_READ, /* The spec has its manifest. Call load_import() once load_can_import(). */
    LOAD_IMPORTING,
    LOAD_DONE,
    LOAD_FAILED,
};

struct load {
    enum load_state state;
    struct launcher *launcher;
    const struct settings *settings;
    struct spec spec;
    char *error; /* Set in LOAD_FAILED. */
    bool ran_out_of_gpu_memory;

    struct process *reader;
    struct import *imports; /* An array, in the order of the spec's apps. */
    size_t importing;       /* How many imports are running. */
};

/* Starts from `manifest`, or from reading the settings' target if that is NULL. */
void load_init(struct load *load, struct launcher *launcher, const struct settings *settings,
               json_t *manifest);

/* Starts to import the apps that have no description yet. */
void load_import(struct load *load);

static inline bool load_can_import(const struct load *load)
{
    return load->state == LOAD_READ && load->launcher->gpus->is_known;
}

/* Ends every process that the load started, except the templates that deployments have opened. */
void load_fini(struct load *load);
