// clang-format Language: C
/* Where replicas' processes come from: a process that has imported libraries, has stopped before
 * the first line of the user's code, and forks.
 *
 *   EMPTY ─▶ LOADING ─▶ FORKING ─(it dies, or is unloaded)─▶ EMPTY
 *                  ├──▶ UNFORKABLE, which starts a fresh process for each order
 *                  └─(it fails, or finds a library to leave to each replica)─▶ EMPTY
 *
 * The **spare** is a process that has gone too far to fork, and fills the next order so that its
 * import is not wasted: the one that described the app, or the template's own if it failed the
 * audit. A spare that no order takes is dismissed. That version's orders wait until it has gone,
 * since its exit handlers could undo what the next import does.
 *
 * Deployments whose code and environment are equal, and that see as many GPUs, share a template.
 * Where only the module is equal, their templates are forked from a stem: a template that has that
 * module's libraries, and has done nothing for any app. No two versions of an app share a template,
 * since its files and its packages may have changed in between. */
#pragma once

#include "gpu/gpus.h"
#include "spec/spec.h"

struct templates {
    struct processes *processes;
    const struct gpus *gpus;
    const struct settings *settings;
    struct list all, leavers;
};

enum template_state { TEMPLATE_EMPTY, TEMPLATE_LOADING, TEMPLATE_FORKING, TEMPLATE_UNFORKABLE };

struct launch_failure {
    const char *error;
    bool is_gpu_memory; /* It ran out. */
};

/* Told once how the first import went. `message` is a "described" or a "wrong_adapter", or else NULL.
 * The app in a "described" gains "import_bytes": the memory that its process held at that point. */
typedef void template_report(void *context, json_t *message,
                             const struct launch_failure *failure);

/* A wish for a process. To cancel it, remove its link. */
struct template_order {
    struct list link;
    uint64_t gpu_mask;
    uint64_t head_start_ns; /* Of an import that the next process will have to do for itself. */
    bool is_for_learning;   /* The spare will not do. */
    /* The process has no owner yet. If it is NULL, `failure` says why. */
    void (*on_process)(struct template_order *order, struct process *process,
                       const struct launch_failure *failure);
};

struct template {
    struct template_order stem_order; /* For its own process. */
    struct template_order describer_order;
    struct templates *templates;
    struct list link;
    char *app_name; /* For messages. */
    uint64_t version;
    char *folder;
    json_t *snapshot; /* Its app's, once a deployment uses it. */
    struct spec_template spec;
    json_t *env;
    bool sizes_pools;   /* The user has left that to us. */
    unsigned gpu_count; /* That its code sees. */
    unsigned users;     /* Deployments, through their templates if it is a stem. */
    bool is_stem;
    struct template *stem; /* Or NULL. */

    enum template_state state;
    struct process *process;
    uint64_t gpu_mask; /* Which GPUs its process sees; 0 for as many as we inherited. */
    uint64_t began_ns;
    uint64_t hang_timeout_ns;
    json_t *left; /* The names of the libraries that each replica imports for itself. */

    struct process *spare; /* Or NULL. */
    uint64_t spare_ns;     /* How long it has worked on what a new process would have to repeat. */
    bool spare_uses_cuda;  /* It can then never see other GPUs. */
    bool is_describing;    /* The spare is importing the user's code. */
    bool shares_weights;   /* The flags say so. */

    bool ran_out_of_gpu_memory;
    char *obstacle; /* Why it is unforkable. */
    char *error;    /* What its process said before it exited. */
    struct list orders;
    template_report *report;
    void *report_context;
};

void templates_init(struct templates *templates, struct processes *processes,
                    const struct gpus *gpus, const struct settings *settings);
void templates_fini(struct templates *templates);
void launcher_drop_unused(struct templates *templates);

/* Dismisses the spares that no replica has taken: all of them, or those that hold GPU memory. */
void launcher_drop_standbys(struct templates *templates, bool only_on_gpus);

/* Imports an app with its guessed template, to have it described. */
void templates_describe(struct templates *templates, const struct spec_app *app, uint32_t threads,
                        uint64_t gpu_mask, bool shares_weights, template_report *report,
                        void *context);

/* Finds or makes a deployment's template. Linear. */
struct template *templates_use(struct templates *templates, const struct spec_app *app,
                               const struct spec_deployment *deployment);

/* Undoes templates_use(), and frees what no one uses any more. */
void template_release(struct template *template);

/* The GPUs on which a replica could take over its spare although that has begun to use CUDA. */
uint64_t template_spare_gpus(const struct template *template);

/* Ends the process of a template that is forking, and its spare unless that is still describing.
 * The next order has it import again. */
void template_unload(struct template *template);

/* Takes a process that has run the user's code and will not serve, and has it exit as Python does.
 */
void template_dismiss(struct template *template, struct process *process);

/* Hears a "loaded" that failed the audit. Returns whether it names a library, which is from now on
 * left to each replica. */
bool template_leave_library(struct template *template, json_t *message);

/* The answer may come before this returns. */
void template_order(struct template *template, struct template_order *order);

/* Answers an order that is in no list with what process_fork() or process_spawn() just returned. */
void template_fill(struct template_order *order, struct process *process);
