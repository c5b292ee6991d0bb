#include "server/template.h"

#include "base/alloc.h"
#include "base/log.h"

#include <stdlib.h>

/* With the working folder on the path, a user's queue.py could stand in for the library's. */
#define PYTHON_MAIN                                                                                \
    "import sys; sys.path[:] = filter(None, sys.path); "                                           \
    "from hotdesk.worker._main import main; main()"

struct process *templates_spawn_python(struct templates *templates, const char *role, json_t *env)
{
    json_t *argv = json_pack("[ssss]", templates->settings->python, "-c", PYTHON_MAIN, role);
    return process_spawn(templates->processes, argv, env);
}

static bool is_set(json_t *env, const char *name)
{
    return json_object_get(env, name) || getenv(name);
}

static json_t *environment_for(const struct spec_template *spec, uint32_t threads)
{
    /* OpenBLAS, MKL and numexpr fall back on the first. */
    static const char *const pools[] = {"OMP_NUM_THREADS", "RAYON_NUM_THREADS",
                                        "TF_NUM_INTRAOP_THREADS"};
    json_t *env = json_copy(spec->env);

    if (!is_set(env, pools[0]))
        for (size_t i = 0; i < COUNT_OF(pools); i++)
            if (!is_set(env, pools[i]))
                json_object_set_new(env, pools[i], json_sprintf("%u", threads));
    if (spec->gpus == 0 && !json_object_get(env, "CUDA_VISIBLE_DEVICES"))
        json_object_set_new(env, "CUDA_VISIBLE_DEVICES", json_string(""));
    return env;
}

/* Takes `env`. */
static struct template *template_new(struct templates *templates, const struct spec_app *app,
                                     const struct spec_template *spec, json_t *env)
{
    struct template *template = alloc_zeroed(1, sizeof *template);

    *template =
        (struct template){.templates = templates, .app_name = app->name, .spec = *spec, .env = env};
    list_init(&template->orders);
    list_append(&templates->all, &template->link);
    return template;
}

static void template_free(struct template *template)
{
    process_abandon(template->process);
    list_remove(&template->link);
    json_decref(template->env);
    free(template->obstacle);
    free(template->error);
    free(template);
}

static struct process *start_import(struct template *template, bool may_fork)
{
    struct process *process = templates_spawn_python(template->templates, "worker", template->env);
    if (process)
        process_tell(process,
                     json_pack("{ss ss sO sb sb}", "op", "load", "framework",
                               template->spec.framework, "code", template->spec.code, "may_fork",
                               may_fork, "describe", template->report != NULL),
                     -1);
    return process;
}

static void report(struct template *template, json_t *message, const char *error)
{
    template_report *tell = template->report;

    template->report = NULL;
    if (tell)
        tell(template->report_context, message, error);
}

static void fail(struct template *template, const char *error)
{
    template->state = TEMPLATE_EMPTY;
    while (!list_empty(&template->orders)) {
        struct template_order *order = LIST_FIRST(&template->orders, struct template_order, link);
        list_remove(&order->link);
        order->on_process(order, NULL, error);
    }
    report(template, NULL, error);
}

static char *describe_spawn_error(void)
{
    return alloc_format("cannot start a process: %s", strerror(errno));
}

static void fill(struct template *template, struct template_order *order)
{
    struct process *process;

    if (template->state == TEMPLATE_FORKING) {
        process = process_fork(template->process);
    } else if (template->process) {
        process = template->process;
        template->process = NULL;
    } else {
        process = start_import(template, false);
    }
    char *error = process ? NULL : describe_spawn_error();
    list_remove(&order->link);
    order->on_process(order, process, error);
    free(error);
}

static void on_loaded(struct template *template, json_t *message)
{
    const char *obstacle = json_string_value(json_object_get(message, "obstacle"));

    if (template->templates->settings->no_fork)
        alloc_replace(&template->obstacle, alloc_string("--no-fork was given"));
    else if (obstacle)
        alloc_replace(&template->obstacle, alloc_format("its import %s", obstacle));
    template->state = template->obstacle ? TEMPLATE_UNFORKABLE : TEMPLATE_FORKING;
    while (!list_empty(&template->orders))
        fill(template, CONTAINER_OF(template->orders.next, struct template_order, link));
    report(template, message, NULL);
}

static void on_control(void *owner, const char *op, json_t *message)
{
    struct template *template = owner;
    const char *error = json_string_value(json_object_get(message, "error"));

    if (!strcmp(op, "failed") && error)
        alloc_replace(&template->error, alloc_string(error));
    else if (!strcmp(op, "loaded") && template->state == TEMPLATE_LOADING)
        on_loaded(template, message);
    else if (!strcmp(op, "misjudged"))
        report(template, message, NULL);
}

static void on_process_exit(void *owner, const char *how)
{
    struct template *template = owner;
    char *error = template->error ? template->error : alloc_format("its process %s", how);

    template->error = NULL;
    template->process = NULL;
    if (template->state == TEMPLATE_LOADING) {
        fail(template, error);
    } else if (template->state == TEMPLATE_FORKING) {
        log_warning("%s has lost its template, and will import again for its next replica: %s",
                    template->app_name, error);
        template->state = TEMPLATE_EMPTY;
    }
    free(error);
}

static void load(struct template *template)
{
    static const struct process_events events = {on_control, NULL, on_process_exit};

    template->state = TEMPLATE_LOADING;
    template->process = start_import(template, !template->templates->settings->no_fork);
    if (template->process) {
        process_adopt(template->process, &events, template);
    } else {
        char *error = describe_spawn_error();
        fail(template, error);
        free(error);
    }
}

void template_order(struct template *template, struct template_order *order)
{
    list_append(&template->orders, &order->link);
    switch (template->state) {
    case TEMPLATE_EMPTY:
        load(template);
        break;
    case TEMPLATE_LOADING:
        break;
    case TEMPLATE_FORKING:
    case TEMPLATE_UNFORKABLE:
        fill(template, order);
        break;
    }
}

void templates_describe(struct templates *templates, const struct spec_app *app, uint32_t threads,
                        template_report *tell, void *context)
{
    struct template *template =
        template_new(templates, app, &app->guess, environment_for(&app->guess, threads));

    template->report = tell;
    template->report_context = context;
    load(template);
}

struct template *templates_use(struct templates *templates, const struct spec_app *app,
                               const struct spec_deployment *deployment)
{
    const struct spec_template *spec = &deployment->template;
    json_t *env = environment_for(spec, deployment->threads);

    LIST_EACH (template, &templates->all, struct template, link) {
        if (!strcmp(template->spec.framework, spec->framework) &&
            json_equal(template->spec.code, spec->code) && json_equal(template->env, env)) {
            json_decref(env);
            template->is_used = true;
            return template;
        }
    }
    struct template *template = template_new(templates, app, spec, env);
    template->is_used = true;
    return template;
}

void templates_init(struct templates *templates, struct processes *processes,
                    const struct settings *settings)
{
    *templates = (struct templates){.processes = processes, .settings = settings};
    list_init(&templates->all);
}

void templates_drop_unused(struct templates *templates)
{
    LIST_EACH (template, &templates->all, struct template, link)
        if (!template->is_used)
            template_free(template);
}

void templates_fini(struct templates *templates)
{
    LIST_EACH (template, &templates->all, struct template, link)
        template_free(template);
}
