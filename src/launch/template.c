#include "launch/template.h"

#include "base/alloc.h"
#include "base/log.h"
#include "launch/spawn.h"
#include "machine/memory.h"

#include <stdlib.h>

/* The first replica has already made the same imports, so only a hang takes this long. */
#define PRELOAD_TIMEOUT_NS SECONDS(120)

enum { EXCLUDED_MAX = 16 };

static const char *name_of(const struct template *template)
{
    return template->deployment ? template->deployment->label : template->app_name;
}

static bool is_true(json_t *message, const char *key)
{
    return json_is_true(json_object_get(message, key));
}

/* ---- Ending processes ---- */

static void on_exited(void *launcher, const char *how)
{
    (void)how;
    templates_advance(launcher);
}

static const struct process_events exiting_events = {.on_exit = on_exited};

/* Ends a process that ran the user's code but will not serve. Requests for the same version wait
 * until it has gone, since its exit handlers could undo what the next import does. */
static void ask_to_exit(struct template *template, struct process *process)
{
    process->tag = template->version;
    process_adopt(process, &exiting_events, template->launcher);
    process_ask_to_exit(process);
}

static bool has_exiting(const struct template *template)
{
    LIST_EACH (process, &template->launcher->processes->all, struct process, link)
        if (process->events == &exiting_events && process->tag == template->version &&
            !process->is_gone)
            return true;
    return false;
}

void template_drop_standby(struct template *template)
{
    if (template->standby)
        ask_to_exit(template, template->standby);
    template->standby = NULL;
}

/* Forgets the template's process. Its preloads are lost with it, so recording starts afresh. */
static void forget_process(struct template *template)
{
    struct preloads *preloads = &template->preloads;

    template->process = NULL;
    json_array_clear(preloads->pending);
    *preloads = (struct preloads){preloads->pending, .last_recorder = preloads->last_recorder};
}

void template_unload(struct template *template)
{
    template_drop_standby(template);
    process_discard(template->process);
    forget_process(template);
}

static struct process *take_candidate(struct template *template)
{
    struct process *candidate = template->candidate;

    template->candidate = NULL;
    template->step = STEP_NONE;
    return candidate;
}

void template_kill_candidate(struct template *template)
{
    process_discard(take_candidate(template));
}

/* ---- The template's process and its standby ---- */

/* Returns why a process exited, for the caller to free. */
static char *explain_exit(const struct process *process, const char *subject, const char *how)
{
    return process->error ? alloc_string(process->error) : alloc_format("%s %s", subject, how);
}

static void on_process_exit(void *owner, const char *how)
{
    struct template *template = owner;
    char *error = explain_exit(template->process, "its process", how);

    log_warning("%s has lost its template, and will import again for its next replica: %s",
                name_of(template), error);
    free(error);
    forget_process(template);
}

/* Makes the candidate process the template's fork server, once it has proved safe to fork. */
static void promote_candidate(struct template *template)
{
    static const struct process_events events = {.on_exit = on_process_exit};

    process_discard(template->process);
    template->process = take_candidate(template);
    process_adopt(template->process, &events, template);
    for (; template->preloads.in_progress; template->preloads.in_progress--)
        json_array_remove(template->preloads.pending, 0);
    if (template->deployment && template->parent->users == 1 && template->parent->process)
        template_unload(template->parent); /* Nothing will be forked from the parent again. */
}

static void on_standby_exit(void *owner, const char *how)
{
    (void)how;
    ((struct template *)owner)->standby = NULL;
}

/* Keeps the candidate process, which will not fork, to become the next replica (the standby).
 * `is_typical` means that each later replica must repeat its work, so that time is recorded. */
static void make_standby(struct template *template, json_t *message, bool is_typical)
{
    static const struct process_events events = {.on_exit = on_standby_exit};

    template_drop_standby(template);
    template->standby = take_candidate(template);
    template->standby_ns = is_typical ? uv_hrtime() - template->step_began_ns : 0;
    template->standby_uses_cuda = is_true(message, "uses_cuda");
    process_adopt(template->standby, &events, template);
}

uint64_t template_standby_gpus(const struct template *template)
{
    if (!template->standby || !template->standby_uses_cuda)
        return 0;
    return template->gpu_mask ? template->gpu_mask
                              : plan_mask_of_all(template->launcher->gpus->count);
}

/* ---- The outcome of a step ---- */

/* Stops templates importing the library that `message` blames as unsafe to fork, so that each
 * replica imports it. Returns false if none is named, or too many are excluded. */
static bool exclude_library(struct template *template, json_t *message, const char *blocker)
{
    json_t *library = json_object_get(message, "library");

    if (!json_is_string(library) || json_array_size(template->excluded) == EXCLUDED_MAX)
        return false;
    json_array_append(template->excluded, library);
    if (template->level == TEMPLATE_APP)
        log_info("%s: each replica imports %s for itself, because that import %s",
                 template->app_name, json_string_value(library), blocker);
    return true;
}

static void keep_first(json_t *array, size_t count)
{
    while (json_array_size(array) > count)
        json_array_remove(array, json_array_size(array) - 1);
}

/* Ends preloading, after one more try of the `safe_count` imports that came before the failure. */
static void stop_preloading(struct template *template, size_t safe_count, const char *why)
{
    log_info("%s: each replica will import some libraries for itself, because %s",
             name_of(template), why);
    template->preloads.is_stopped = true;
    keep_first(template->preloads.pending,
               safe_count < template->preloads.in_progress ? safe_count : 0);
}

/* Turns `share_weights` off, so that each replica runs the constructor. Takes over `why`. */
static void stop_sharing_weights(struct template *template, char *why)
{
    log_warning("%s cannot share its weights, so each replica runs the constructor: %s",
                name_of(template), why);
    template->blocker = why;
}

static void reject_import(struct template *template, json_t *message, const char *blocker)
{
    if (!template->launcher->may_fork)
        template->blocker = alloc_string("--no-fork was given");
    else if (!exclude_library(template, message, blocker))
        template->blocker = alloc_format("its import %s", blocker);
    make_standby(template, message, template->blocker);
    if (is_true(message, "is_tainted"))
        template_drop_standby(template);
}

static void reject_preload(struct template *template, json_t *message, const char *blocker)
{
    size_t safe_count = (size_t)json_integer_value(json_object_get(message, "safe_count"));

    if (exclude_library(template->parent, message, blocker)) {
        /* Retry with only the imports that the excluded library begins with. A later replica, which
         * treats that library as the user's code, reports the rest for preloading. */
        struct preloads *preloads = &template->preloads;
        keep_first(preloads->pending, safe_count + 1);
        preloads->last_recorder = units_max(preloads->last_recorder, preloads->recorder);
        preloads->recorder = 0;
    } else {
        stop_preloading(template, safe_count, blocker);
    }
    /* With shared weights, kill the fork: it must not run its parent's exit handlers. */
    if (template->deployment->shares_weights && !template->blocker)
        template_kill_candidate(template);
    else
        ask_to_exit(template, take_candidate(template));
}

static void reject_construct(struct template *template, json_t *message, const char *blocker)
{
    bool has_only_imported = is_true(message, "has_only_imported");

    stop_sharing_weights(
        template, alloc_format("its %s %s", has_only_imported ? "import" : "constructor", blocker));
    if (has_only_imported)
        make_standby(template, message, false);
    else
        ask_to_exit(template, take_candidate(template));
}

static void on_loaded(struct template *template, json_t *message)
{
    const char *blocker = json_string_value(json_object_get(message, "fork_blocker"));

    if (!blocker && template->launcher->may_fork)
        promote_candidate(template);
    else if (template->step == STEP_PRELOAD)
        reject_preload(template, message, blocker);
    else if (template->step == STEP_CONSTRUCT)
        reject_construct(template, message, blocker);
    else
        reject_import(template, message, blocker);
    templates_advance(template->launcher);
}

static void end_describing(struct template *template, json_t *message,
                           const struct launch_failure *failure)
{
    launch_described *on_described = template->on_described;

    template->on_described = NULL;
    if (on_described)
        on_described(template->context, message, failure);
}

static void on_candidate_control(void *owner, const char *op, json_t *message)
{
    struct template *template = owner;
    bool is_describing = template->step == STEP_DESCRIBE;

    if (!strcmp(op, "loaded") && !is_describing) {
        on_loaded(template, message);
    } else if (!strcmp(op, "described") && is_describing) {
        uint64_t bytes = memory_anonymous_bytes(template->candidate->pid);
        json_object_set_new(json_object_get(message, "app"), "import_bytes",
                            json_integer((json_int_t)bytes));
        make_standby(template, message, true);
        end_describing(template, message, NULL);
    } else if (!strcmp(op, "wrong_adapter")) {
        if (is_describing) {
            ask_to_exit(template, take_candidate(template));
            template_unload(template);
        }
        end_describing(template, message, NULL);
    }
}

/* Fails the process requests that waited for this template to load. If it is a MODULE template,
 * they retry without it instead, so that each app fails with its own error. */
static void fail_waiting(struct template *template, const struct launch_failure *failure)
{
    struct list failed; /* A list of its own, since callbacks may change the queue. */

    list_init(&failed);
    LIST_EACH (launch, &template->launcher->queue, struct launch, link) {
        if (launch->awaited == template && template->level == TEMPLATE_MODULE) {
            launch->bypassed = template;
        } else if (launch->awaited == template) {
            list_remove(&launch->link);
            list_append(&failed, &launch->link);
        }
    }
    for (struct launch *launch; (launch = LIST_FIRST(&failed, struct launch, link));) {
        list_remove(&launch->link);
        launch->on_process(launch, NULL, failure);
    }
}

static void on_candidate_exit(void *owner, const char *how)
{
    struct template *template = owner;
    enum template_step step = template->step;
    const struct process *candidate = take_candidate(template);
    char *error = explain_exit(
        candidate, template->deployment ? "a copy of its template" : "its process", how);
    struct launch_failure failure = {error, candidate->is_out_of_gpu_memory};

    if (step == STEP_PRELOAD) {
        stop_preloading(template, 0,
                        candidate->is_overdue ? "they hung in a copy of its template" : error);
    } else if (step == STEP_DESCRIBE) {
        template_unload(template);
        end_describing(template, NULL, &failure);
    } else {
        fail_waiting(template, &failure);
    }
    free(error);
    templates_advance(template->launcher);
}

/* ---- Beginning a step ---- */

static json_t *make_step_message(const struct template *template, enum template_step step,
                                 bool may_fork)
{
    const struct spec_app *app = template->app;

    if (step == STEP_DESCRIBE)
        return json_pack("{ss sb}", "op", "describe", "share_weights", template->may_share_weights);
    if (step == STEP_PRELOAD)
        return json_pack("{ss sO sO}", "op", "preload", "imports", template->preloads.pending,
                         "excluded", template->parent->excluded);
    if (step == STEP_CONSTRUCT)
        return json_pack("{ss s{ss ss si si si ss sI sO}}", "op", "construct", "replica", "app",
                         app->name, "deployment", template->deployment->name, "number", 0, "rank",
                         0, "world_size", 1, "route_prefix",
                         app->route_prefix ? app->route_prefix : "", "version",
                         (json_int_t)app->version, "settings", template->deployment->settings);
    return json_pack("{ss sO? ss sO sO sb si}", "op", step == STEP_IMPORT ? "import" : "load",
                     "snapshot", template->snapshot, "framework", template->spec.framework, "code",
                     template->spec.code, "excluded", template->excluded, "may_fork", may_fork,
                     "gpu_count", (int)template->launcher->gpus->count);
}

static void begin_step(struct template *template, enum template_step step,
                       struct process *candidate, const struct launch *launch)
{
    static const struct process_events events = {on_candidate_control, NULL, on_candidate_exit};
    uint64_t timeout_ns = step == STEP_PRELOAD ? PRELOAD_TIMEOUT_NS : NEVER;

    template->candidate = candidate;
    template->step = step;
    template->step_began_ns = uv_hrtime() - launch->head_start_ns;
    template->preloads.in_progress = json_array_size(template->preloads.pending);
    process_adopt(candidate, &events, template);
    process_set_deadline(candidate, units_min(template->hang_timeout_ns, timeout_ns));
    process_send(candidate, make_step_message(template, step, template->launcher->may_fork), -1);
}

void template_begin_describing(struct launch *launch, struct process *process,
                               const struct launch_failure *failure)
{
    if (process)
        begin_step(launch->template, STEP_DESCRIBE, process, launch);
    else
        end_describing(launch->template, NULL, failure);
}

/* Returns the step that a template must take before it gives out another process. */
static enum template_step find_due_step(struct template *template)
{
    if (template->level != TEMPLATE_DEPLOYMENT) {
        if (template->process || template->blocker)
            return STEP_NONE;
        return template->level == TEMPLATE_MODULE ? STEP_IMPORT : STEP_LOAD;
    }
    if (template->spec.command)
        return STEP_NONE;
    if (template->parent->blocker) {
        if (template_must_construct(template))
            stop_sharing_weights(template, alloc_string(template->parent->blocker));
        return STEP_NONE;
    }
    if (template_must_construct(template))
        return STEP_CONSTRUCT;
    return json_array_size(template->preloads.pending) ? STEP_PRELOAD : STEP_NONE;
}

/* ---- Filling requests ---- */

/* Forks the template's process, or starts a fresh one if it has none. Sets the request's `error`.
 */
static struct process *fork_or_spawn(const struct template *template, struct launch *launch)
{
    struct process *process = template->process ? process_fork(template->process)
                                                : spawn_from_template(template, launch->gpu_mask);

    launch->error = process ? 0 : errno;
    return process;
}

static struct process *obtain(struct template *template, struct launch *launch,
                              bool may_use_standby);

/* Forks a candidate process from this template or its nearest running ancestor, and begins
 * `step`. */
static void try_step(struct template *template, enum template_step step, struct launch *launch)
{
    struct template *parent = template->parent == launch->bypassed ? NULL : template->parent;
    struct process *candidate = parent && !template->process
                                    ? obtain(parent, launch, step != STEP_PRELOAD)
                                    : fork_or_spawn(template, launch);

    if (!candidate)
        return;
    if (!template->process)
        template->gpu_mask = parent && !parent->blocker ? parent->gpu_mask : launch->gpu_mask;
    begin_step(template, step, candidate, launch);
}

/* Returns a process with all of the template's imports done. Returns NULL on failure, which sets
 * `launch->error`, or if the request must wait for a template to load or an old process to exit. */
static struct process *obtain(struct template *template, struct launch *launch,
                              bool may_use_standby)
{
    uint64_t standby_gpus = may_use_standby ? template_standby_gpus(template) : 0;

    if (standby_gpus && launch->gpu_mask && launch->gpu_mask != standby_gpus)
        template_drop_standby(template);
    struct process *process = may_use_standby ? template->standby : NULL;
    enum template_step step = process || template->candidate ? STEP_NONE : find_due_step(template);

    if (step)
        try_step(template, step, launch);
    if (template->candidate)
        launch->awaited = template;
    if (step || template->candidate)
        return NULL;
    if (!process && !template->process && template->deployment && template->parent)
        return obtain(template->parent, launch, may_use_standby);
    if (has_exiting(template))
        return NULL;

    if (process) {
        template->standby = NULL;
        launch->head_start_ns = template->standby_ns;
    } else if ((process = fork_or_spawn(template, launch)) && !template->process &&
               template->level == TEMPLATE_APP) {
        process_send(process, make_step_message(template, STEP_LOAD, false), -1);
    }
    return process;
}

/* Gives a process or an error to the first queued request that need not wait. False if none. */
static bool answer_one(struct launcher *launcher)
{
    LIST_EACH (launch, &launcher->queue, struct launch, link) {
        launch->awaited = NULL;
        launch->head_start_ns = 0;
        launch->error = 0;
        struct process *process = obtain(launch->template, launch, true);
        if (!process && !launch->error)
            continue;

        char *error =
            process ? NULL : alloc_format("cannot start a process: %s", strerror(launch->error));
        list_remove(&launch->link);
        launch->on_process(launch, process, &(struct launch_failure){error});
        free(error);
        return true;
    }
    return false;
}

void templates_advance(struct launcher *launcher)
{
    /* Each pass starts from the head, because a callback may add or cancel requests. */
    while (answer_one(launcher))
        continue;
    /* Preloading does not wait for a request, unless it would first have to load the parent. */
    LIST_EACH (template, &launcher->templates, struct template, link)
        if (json_array_size(template->preloads.pending) && !template->candidate &&
            (template->process || template->parent->process) &&
            find_due_step(template) == STEP_PRELOAD)
            try_step(template, STEP_PRELOAD, &(struct launch){0});
}
