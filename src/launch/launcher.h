// clang-format Language: C
/* How a replica's process comes to be: by exec of the spec's `command`, or else by a fork of a
 * template, which is a Python fork server that has imported libraries (see template.h).
 *
 * The core opens a template for each deployment, and calls launcher_request() for each replica.
 * Requests wait in one queue while templates load, and each gets one callback unless it is
 * cancelled. However it was made, the process has its socket to the core at WIRE_FD, is a child of
 * the supervisor, and is waiting for a "serve" message.
 *
 * A **standby** is a process that can serve but not fork, such as the one that imported an app to
 * describe it. It is given to the next request, so that its import is not wasted.
 *
 * Functions that take the launcher are linear in the number of templates or requests. */
#pragma once

#include "gpu/gpus.h"
#include "spec/spec.h"

struct template;

struct launcher {
    struct processes *processes;
    const struct gpus *gpus;
    const struct settings *settings;
    bool may_fork; /* --no-fork was not given. */
    struct list templates, queue;
    uint64_t last_version; /* The last number given out as a spec_app's `version`. */
};

struct launch_failure {
    const char *error;
    bool is_gpu_memory; /* The cause is that GPU memory ran out. */
};

/* A request for one process. The caller zeroes it and sets the first two fields. */
struct launch {
    uint64_t gpu_mask;
    /* Called with the new process, which has no owner yet, or with NULL and the failure. */
    void (*on_process)(struct launch *launch, struct process *process,
                       const struct launch_failure *failure);
    uint64_t head_start_ns; /* Import time that a standby saved, and the next replica will pay. */

    /* Private. */
    struct list link;
    struct template *template, *awaited, *bypassed;
    int error;
};

enum { TEMPLATE_CHAIN_MAX = 3 };

struct template_info {
    const char *fork_blocker;    /* Why Python replicas start as fresh processes, or NULL. */
    const char *weights_blocker; /* Why `share_weights` was given up, or NULL. */
    /* The running fork servers, nearest first: replicas fork from pids[0]. The rest are 0. */
    pid_t pids[TEMPLATE_CHAIN_MAX];
    const struct process *standby; /* Or NULL. */
    uint64_t standby_gpus;         /* The GPUs on which the standby has started CUDA, or 0. */
    bool sizes_thread_pools;       /* The user has not set OMP_NUM_THREADS. */
};

/* Needs no cleanup: launcher_close() and launcher_drop_unused() free every template. */
void launcher_init(struct launcher *launcher, struct processes *processes, const struct gpus *gpus,
                   const struct settings *settings);

/* ---- For a deployment ---- */

/* Makes a deployment's template. Borrows `app`, and `spec` until launcher_reconfigure(). `owner` is
 * passed to launcher_unload()'s `is_needed`. */
struct template *launcher_open(struct launcher *launcher, const struct spec_app *app,
                               const struct spec_deployment *spec, void *owner);
void launcher_reconfigure(struct template *template, const struct spec_deployment *spec);
void launcher_close(struct template *template); /* Cancel its requests first. */
struct template_info launcher_inspect(const struct template *template);

/* Queues a request for one process. Its `on_process` may run before this returns. */
void launcher_request(struct template *template, struct launch *launch);
void launcher_cancel(struct launch *launch); /* Does nothing unless it is queued. */

/* Adds to a "serve" message what a fork must be told: its GPUs, and whether to report imports. */
void launcher_add_serve_fields(const struct template *template, uint64_t gpu_mask, json_t *message);

/* Handle a replica's "imported" and "diverged" messages; see template.h. */
void launcher_on_imported(struct template *template, uint64_t replica_number, json_t *modules);
void launcher_on_diverged(struct template *template);

/* ---- Freeing host memory, and accounting for it ---- */

/* Kills each fork server that no needed deployment descends from, and returns whether there was
 * any. A later request imports again. */
bool launcher_unload(struct launcher *launcher, bool (*is_needed)(const void *owner));

/* Whether any process is importing an app or its libraries. */
bool launcher_is_importing(const struct launcher *launcher);

/* Whether `process` is importing an app or is a standby: it will become a replica or exit. */
bool launcher_is_import(const struct launcher *launcher, const struct process *process);

/* ---- For loading a target ---- */

/* Starts a Python process that waits for a "read" message. Returns NULL and errno on failure. */
struct process *launcher_start_reader(struct launcher *launcher, const struct settings *settings);

/* The callback of launcher_describe(). Gets a "described" or "wrong_adapter" message, or NULL and
 * the failure. A described app gains "import_bytes", the memory that its process then held. */
typedef void launch_described(void *context, json_t *message, const struct launch_failure *failure);

/* Imports an app in a fork of the template `app->guess`, to list its deployments. Calls back
 * once. */
void launcher_describe(struct launcher *launcher, const struct spec_app *app, uint32_t threads,
                       uint64_t gpu_mask, launch_described *on_described, void *context);

/* Frees the templates that launcher_describe() made and no deployment has opened. */
void launcher_drop_unused(struct launcher *launcher);

/* Has the standbys exit: all of them, or only those that have started CUDA. */
void launcher_drop_standbys(struct launcher *launcher, bool only_on_gpus);
