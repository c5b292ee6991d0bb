// clang-format Language: C
/* Templates, and the queue of requests for their forks. Private to src/launch.
 *
 * A template is a fork server: a Python process that has imported something, and forks on request.
 * A deployment's replicas descend from a chain of up to three:
 *
 *   level        its step      has imported
 *   MODULE       "import"      the libraries of a module that several apps come from
 *   APP          "load"        the libraries that one app's code begins with
 *   DEPLOYMENT   "preload"     the libraries that its first replica went on to import
 *                "construct"   the user's code, and has run the constructor (`share_weights`)
 *
 * Each is made in the same way. A **candidate** is forked from the nearest process up the chain, or
 * started afresh if there is none. It takes one step and audits itself for what a fork would break.
 * If it passes, it becomes the template's process. If not, the template is as it was, and the
 * candidate becomes the standby or exits. Requests wait while a candidate is at work.
 *
 * A DEPLOYMENT template with no process passes requests to its parent. A template whose audit
 * failed for good, or that has a `command`, starts a fresh process for each request. */
#pragma once

#include "launch/launcher.h"

enum template_level { TEMPLATE_MODULE, TEMPLATE_APP, TEMPLATE_DEPLOYMENT };

/* STEP_DESCRIBE imports the user's code in a fork of an APP template, which ends as the standby. */
enum template_step {
    STEP_NONE,
    STEP_IMPORT,
    STEP_LOAD,
    STEP_DESCRIBE,
    STEP_PRELOAD,
    STEP_CONSTRUCT
};

/* One replica, the recorder, reports the libraries that it imported beyond its template's. The
 * template preloads those, so that later replicas share them. */
struct preloads {
    json_t *pending;        /* Imports to preload, in the order that the replica made them. */
    size_t in_progress;     /* How many of `pending`, from its start, are being imported now. */
    uint64_t recorder;      /* The number of the replica that reports its imports, or 0. */
    uint64_t last_recorder; /* Only a replica numbered above this may become the recorder. */
    bool is_stopped;        /* An import failed, so further reports are ignored. */
};

struct template {
    struct launcher *launcher;
    struct list link;
    enum template_level level;
    unsigned users;          /* How many deployments have it in their chain. */
    struct template *parent; /* Or NULL. */

    /* What to run. These are copies, since a template may outlive the app that it was made for. */
    char *app_name, *folder;
    uint64_t version;
    struct spec_template spec;
    json_t *env;
    unsigned gpu_count; /* How many GPUs its code sees. */
    json_t *snapshot;   /* The text of the app's modules, once a deployment uses it. */
    json_t *excluded;   /* Libraries that are unsafe to fork, so each replica imports them. */
    uint64_t hang_timeout_ns;

    struct process *process, *candidate, *standby; /* Each may be NULL. */
    uint64_t step_began_ns;
    enum template_step step; /* The step that the candidate is taking. */
    bool standby_uses_cuda;
    uint64_t gpu_mask;   /* The GPUs that this template's processes see; 0 for all. */
    uint64_t standby_ns; /* How long the standby worked on what a new process must repeat. */
    char *blocker; /* Why its "import", "load" or "construct" is never tried again; or NULL. */

    /* Only for an APP template that launcher_describe() made. */
    struct launch describe;
    launch_described *on_described; /* NULL once it has been called. */
    void *context;
    bool may_share_weights;

    /* Only for a DEPLOYMENT template. */
    const struct spec_app *app;
    const struct spec_deployment *deployment;
    void *owner;
    struct preloads preloads;
    bool has_diverged; /* Replicas set different environment variables before an import. */
};

/* Fills the queued requests that can be filled, and begins the steps that are due. */
void templates_advance(struct launcher *launcher);

/* The `on_process` of a template's `describe`: has the process import the app and describe it. */
void template_begin_describing(struct launch *launch, struct process *process,
                               const struct launch_failure *failure);

/* Kills the template's fork server and has its standby exit. A `candidate` keeps loading. */
void template_unload(struct template *template);
void template_kill_candidate(struct template *template);
void template_drop_standby(struct template *template);

/* Returns the GPUs to which the standby is tied by having started CUDA, or 0. */
uint64_t template_standby_gpus(const struct template *template);

/* Whether a DEPLOYMENT template is to share weights, and has no process that holds them. */
static inline bool template_must_construct(const struct template *template)
{
    return template->deployment->shares_weights && !template->blocker && !template->process;
}
