#include "launch/branch.h"

#include "base/alloc.h"
#include "base/log.h"

#include <stdlib.h>

/* The first replica has made the same imports, so only one that hangs here comes near this. */
#define LEARNING_MAX_NS SECONDS(120)

enum { LESSON_MODULES_MAX = 4096 };

static const struct process_events copy_events, process_events;

static void advance(struct branch *branch);

static struct template_order *take_order(struct branch *branch)
{
    struct template_order *order = LIST_FIRST(&branch->orders, struct template_order, link);

    if (order)
        list_remove(&order->link);
    return order;
}

/* ---- Ending a step ---- */

static void end_step(struct branch *branch)
{
    uv_timer_stop(&branch->timer);
    process_discard(branch->copy);
    branch->copy = NULL;
    branch->step = BRANCH_AT_REST;
}

static void keep_copy(struct branch *branch)
{
    process_discard(branch->process);
    branch->process = branch->copy;
    branch->copy = NULL;
    process_adopt(branch->process, &process_events, branch);
    for (; branch->in_hand; branch->in_hand--)
        json_array_remove(branch->lesson, 0);
    if (branch->template->users == 1 && branch->template->state == TEMPLATE_FORKING)
        template_unload(branch->template);
}

static void shorten_lesson(struct branch *branch, size_t count)
{
    while (json_array_size(branch->lesson) > count)
        json_array_remove(branch->lesson, json_array_size(branch->lesson) - 1);
}

/* The first `harmless` imports get another try. Later ones might depend on the culprit. */
static void stop_learning(struct branch *branch, size_t harmless, const char *why)
{
    log_info("%s: each replica will import some libraries for itself, because %s",
             branch->spec->label, why);
    branch->has_stopped_learning = true;
    shorten_lesson(branch, harmless < branch->in_hand ? harmless : 0);
}

/* The next try takes only the libraries that the culprit begins with. A later replica, which knows
 * to watch the culprit as it does the user's code, teaches the rest. */
static void change_teacher(struct branch *branch, size_t harmless)
{
    shorten_lesson(branch, harmless + 1);
    branch->last_teacher = units_max(branch->last_teacher, branch->teacher);
    branch->teacher = 0;
}

/* Takes `why`. */
static void stop_sharing_weights(struct branch *branch, char *why)
{
    log_warning("%s cannot share its weights, so each replica runs the constructor: %s",
                branch->spec->label, why);
    alloc_replace(&branch->obstacle, why);
}

/* A constructor that fails here would have failed in a replica, and counts as that would. */
static void fail_step(struct branch *branch, const char *error)
{
    bool was_learning = branch->step == BRANCH_LEARNING;

    end_step(branch);
    if (was_learning)
        stop_learning(branch, 0, error);
    else
        for (struct template_order *order; (order = take_order(branch));)
            order->on_process(order, NULL, &(struct launch_failure){error});
    advance(branch);
}

/* Gives a process that is no use as a template to the first order. */
static void hand_over(struct branch *branch, struct process *process)
{
    struct template_order *first = take_order(branch);

    if (first)
        first->on_process(first, process, NULL);
    else if (process->pid)
        template_dismiss(branch->template, process);
    else
        process_discard(process);
}

static void reject_copy(struct branch *branch, json_t *message, const char *obstacle)
{
    size_t harmless = (size_t)json_integer_value(json_object_get(message, "harmless"));
    bool has_only_imported = json_is_true(json_object_get(message, "has_only_imported"));
    struct process *copy = branch->copy;

    if (branch->step == BRANCH_CONSTRUCTING)
        stop_sharing_weights(
            branch,
            alloc_format("its %s %s", has_only_imported ? "import" : "constructor", obstacle));
    else if (template_leave_library(branch->template, message))
        change_teacher(branch, harmless);
    else
        stop_learning(branch, harmless, obstacle);

    branch->copy = NULL;
    if (has_only_imported)
        hand_over(branch, copy);
    else if (branch->spec->shares_weights && !branch->obstacle)
        process_discard(copy); /* Its exit handlers are those of the weights' holder. */
    else
        template_dismiss(branch->template, copy);
}

static void on_loaded(struct branch *branch, json_t *message)
{
    const char *obstacle = json_string_value(json_object_get(message, "fork_blocker"));

    if (obstacle)
        reject_copy(branch, message, obstacle);
    else
        keep_copy(branch);
    end_step(branch);
    advance(branch);
}

static void on_copy_control(void *owner, const char *op, json_t *message)
{
    struct branch *branch = owner;
    const char *error = json_string_value(json_object_get(message, "error"));

    if (!strcmp(op, "failed") && error)
        alloc_replace(&branch->error, alloc_string(error));
    else if (!strcmp(op, "loaded"))
        on_loaded(branch, message);
}

static void on_copy_exit(void *owner, const char *how)
{
    struct branch *branch = owner;
    char *error = branch->error ? branch->error : alloc_format("a copy of its template %s", how);

    branch->error = NULL;
    branch->copy = NULL;
    fail_step(branch, error);
    free(error);
}

static void on_overdue(uv_timer_t *timer)
{
    fail_step(CONTAINER_OF(timer, struct branch, timer), "they hung in a copy of its template");
}

static const struct process_events copy_events = {on_copy_control, NULL, on_copy_exit};

/* ---- Between steps ---- */

static void on_process_control(void *owner, const char *op, json_t *message)
{
    (void)owner, (void)op, (void)message;
}

static void forget(struct branch *branch)
{
    branch->process = NULL;
    branch->teacher = 0;
    branch->has_stopped_learning = false;
    branch->in_hand = 0;
    json_array_clear(branch->lesson);
}

static void on_process_exit(void *owner, const char *how)
{
    struct branch *branch = owner;

    log_warning(
        "%s has lost its template, and will import again for its next replica: its process %s",
        branch->spec->label, how);
    forget(branch);
}

static const struct process_events process_events = {on_process_control, NULL, on_process_exit};

/* ---- Beginning a step ---- */

static json_t *make_step_order(struct branch *branch)
{
    const char *prefix = branch->app->route_prefix;

    branch->in_hand = json_array_size(branch->lesson);
    if (branch->step == BRANCH_LEARNING)
        return json_pack("{ss sO sO}", "op", "learn", "lesson", branch->lesson, "left",
                         branch->template->left);
    return json_pack("{ss s{ss ss si si si ss sI}}", "op", "construct", "replica", "app",
                     branch->app->name, "deployment", branch->spec->name, "number", 0, "rank", 0,
                     "world_size", 1, "route_prefix", prefix ? prefix : "", "version",
                     (json_int_t)branch->app->version);
}

static void on_copy(struct template_order *order, struct process *process,
                    const struct launch_failure *failure)
{
    struct branch *branch = CONTAINER_OF(order, struct branch, copy_order);

    if (!process) {
        fail_step(branch, failure->error);
    } else if (branch->template->obstacle) {
        /* Only a first import finds that out. It is no copy, but will do as a replica. */
        hand_over(branch, process);
        end_step(branch);
        advance(branch);
    } else {
        branch->copy = process;
        process_adopt(process, &copy_events, branch);
        process_set_deadline(process, branch->spec->hang_timeout_ns);
        process_send(process, make_step_order(branch), -1);
    }
}

static void pass_on(struct branch *branch, struct template_order *order)
{
    if (branch->process)
        template_fill(order, process_fork(branch->process));
    else
        template_order(branch->template, order);
}

static void begin_step(struct branch *branch, enum branch_step step)
{
    branch->step = step;
    branch->copy_order.is_for_learning = step == BRANCH_LEARNING;
    if (step == BRANCH_LEARNING)
        uv_timer_start(&branch->timer, on_overdue, units_ms_until(LEARNING_MAX_NS, 0), 0);
    pass_on(branch, &branch->copy_order);
}

static bool must_construct(const struct branch *branch)
{
    return branch->spec->shares_weights && !branch->obstacle && !branch->process;
}

static void advance(struct branch *branch)
{
    if (branch->step != BRANCH_AT_REST)
        return;
    if (must_construct(branch) && branch->template->obstacle)
        stop_sharing_weights(branch, alloc_string(branch->template->obstacle));

    if (must_construct(branch)) {
        if (!list_empty(&branch->orders))
            begin_step(branch, BRANCH_CONSTRUCTING);
    } else if (json_array_size(branch->lesson) && !branch->template->obstacle &&
               (branch_source(branch) || !list_empty(&branch->orders))) {
        begin_step(branch, BRANCH_LEARNING);
    } else {
        for (struct template_order *order; (order = take_order(branch));)
            pass_on(branch, order);
    }
}

void branch_order(struct branch *branch, struct template_order *order)
{
    list_append(&branch->orders, &order->link);
    advance(branch);
}

struct process *branch_source(const struct branch *branch)
{
    if (branch->process)
        return branch->process;
    return branch->template->state == TEMPLATE_FORKING ? branch->template->process : NULL;
}

bool branch_unload(struct branch *branch)
{
    if (!branch->process || branch->step != BRANCH_AT_REST)
        return false;
    process_discard(branch->process);
    forget(branch);
    return true;
}

void branch_note_divergence(struct branch *branch)
{
    if (branch->has_diverged)
        return;
    log_info("%s: each replica will import some libraries for itself, because they differ in the "
             "environment variables that they set first",
             branch->spec->label);
    branch->has_diverged = true;
    list_remove(&branch->copy_order.link);
    end_step(branch);
    process_discard(branch->process);
    forget(branch);
    advance(branch);
}

bool branch_wants_teacher(const struct branch *branch)
{
    const struct scaling *scaling = &branch->spec->scaling;

    return !branch->teacher && !branch->has_diverged && !branch->template->obstacle &&
           (scaling->max_replicas > 1 || scaling->min_replicas == 0);
}

void branch_learn(struct branch *branch, uint64_t number, json_t *modules)
{
    if (branch_wants_teacher(branch) && !must_construct(branch) && number > branch->last_teacher)
        branch->teacher = number;
    if (number != branch->teacher || branch->has_stopped_learning ||
        json_array_size(branch->lesson) + json_array_size(modules) > LESSON_MODULES_MAX)
        return;
    json_array_extend(branch->lesson, modules);
    advance(branch);
}

void branch_init(struct branch *branch, uv_loop_t *loop, struct template *template,
                 const struct spec_app *app, const struct spec_deployment *spec)
{
    *branch = (struct branch){.template = template,
                              .app = app,
                              .spec = spec,
                              .copy_order.on_process = on_copy,
                              .lesson = json_array()};
    uv_timer_init(loop, &branch->timer);
    list_init(&branch->orders);
    list_init(&branch->copy_order.link);
}

void branch_fini(struct branch *branch)
{
    end_step(branch);
    list_remove(&branch->copy_order.link);
    process_discard(branch->process);
    json_decref(branch->lesson);
    free(branch->error);
    free(branch->obstacle);
}
