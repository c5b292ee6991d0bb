#include "launch/template.h"

#include "base/alloc.h"
#include "base/log.h"
#include "launch/environment.h"
#include "machine/memory.h"

#include <stdlib.h>

enum { LEFT_MAX = 16, HANG_TIMEOUT_S = 3600 };

/* A process that ran the user's code in vain, and is running its exit handlers. */
struct leaver {
    struct list link;
    struct templates *templates;
    struct process *process;
    uint64_t version;
};

static uint64_t default_hang_timeout_ns(const struct settings *settings)
{
    return units_ns(settings_number(settings->flags, "hang_timeout_s"));
}

/* Takes `env`. */
static struct template *template_new(struct templates *templates, const struct spec_app *app,
                                     const struct spec_template *spec, json_t *env,
                                     unsigned gpu_count)
{
    struct template *template = alloc_zeroed(1, sizeof *template);

    *template = (struct template){.templates = templates,
                                  .app_name = alloc_string(app->name),
                                  .version = app->version,
                                  .folder = app->folder ? alloc_string(app->folder) : NULL,
                                  .spec = *spec,
                                  .env = env,
                                  .left = json_array(),
                                  .hang_timeout_ns = default_hang_timeout_ns(templates->settings),
                                  .gpu_count = gpu_count,
                                  .sizes_pools = interpreter_sizes_pools(spec)};
    json_incref(spec->json);
    list_init(&template->orders);
    list_init(&template->stem_order.link);
    list_init(&template->describer_order.link);
    list_append(&templates->all, &template->link);
    return template;
}

static bool imports_alike(const struct template *template, uint64_t version,
                          const struct spec_template *spec, json_t *env, unsigned gpu_count)
{
    return template->version == version && !strcmp(template->spec.framework, spec->framework) &&
           !strcmp(template->spec.module, spec->module) && json_equal(template->env, env) &&
           template->gpu_count == gpu_count;
}

/* Finds or makes the stem of a new template, if it should have one. Linear. */
static void give_stem(struct template *template, const struct spec_app *app)
{
    struct templates *templates = template->templates;

    if (!app->shares_module || settings_bool(templates->settings->flags, "no_fork"))
        return;
    LIST_EACH (stem, &templates->all, struct template, link)
        if (stem->is_stem &&
            imports_alike(stem, app->version, &template->spec, template->env, template->gpu_count))
            template->stem = stem;
    if (!template->stem) {
        template->stem = template_new(templates, app, &template->spec, json_incref(template->env),
                                      template->gpu_count);
        template->stem->is_stem = true;
    }
}

static void drop_spare(struct template *template)
{
    if (template->is_describing)
        process_discard(template->spare);
    else if (template->spare)
        template_dismiss(template, template->spare);
    template->spare = NULL;
    template->is_describing = false;
}

static void template_free(struct template *template)
{
    drop_spare(template);
    list_remove(&template->stem_order.link);
    LIST_EACH (order, &template->orders, struct template_order, link)
        list_remove(&order->link);
    process_discard(template->process);
    list_remove(&template->link);
    json_decref(template->env);
    json_decref(template->snapshot);
    json_decref(template->left);
    json_decref(template->spec.json);
    free(template->app_name);
    free(template->folder);
    free(template->obstacle);
    free(template->error);
    free(template);
}

static void order_import(struct template *template, struct process *process, bool may_fork)
{
    process_send(process,
                 json_pack("{ss sO? ss sO sO sb si}", "op", template->is_stem ? "import" : "load",
                           "snapshot", template->snapshot, "framework", template->spec.framework,
                           "code", template->spec.code, "left", template->left, "may_fork",
                           may_fork, "gpu_count", (int)template->templates->gpus->count),
                 -1);
}

static void report(struct template *template, json_t *message,
                   const struct launch_failure *failure)
{
    template_report *tell = template->report;

    template->report = NULL;
    if (tell)
        tell(template->report_context, message, failure);
}

static void fail(struct template *template, const char *error)
{
    struct launch_failure failure = {error, template->ran_out_of_gpu_memory};

    template->ran_out_of_gpu_memory = false;
    template->state = TEMPLATE_EMPTY;
    while (!list_empty(&template->orders)) {
        struct template_order *order = LIST_FIRST(&template->orders, struct template_order, link);
        list_remove(&order->link);
        order->on_process(order, NULL, &failure);
    }
}

static char *describe_spawn_error(void)
{
    return alloc_format("cannot start a process: %s", strerror(errno));
}

/* ---- Filling orders ---- */

uint64_t template_spare_gpus(const struct template *template)
{
    if (!template->spare || !template->spare_uses_cuda)
        return 0;
    return template->gpu_mask ? template->gpu_mask
                              : plan_mask_of_all(template->templates->gpus->count);
}

void template_fill(struct template_order *order, struct process *process)
{
    char *error = process ? NULL : describe_spawn_error();

    order->on_process(order, process, &(struct launch_failure){error});
    free(error);
}

static bool gets_spare(const struct template *template, const struct template_order *order)
{
    return template->spare && !order->is_for_learning;
}

static void fill(struct template *template, struct template_order *order)
{
    struct process *process;

    order->head_start_ns = 0;
    if (gets_spare(template, order)) {
        process = template->spare;
        template->spare = NULL;
        order->head_start_ns = template->spare_ns;
    } else if (template->state == TEMPLATE_FORKING) {
        process = process_fork(template->process);
    } else {
        process = interpreter_start_worker(template, order->gpu_mask);
        if (process && !template->is_stem)
            order_import(template, process, false);
    }
    list_remove(&order->link);
    template_fill(order, process);
}

static bool has_leaver(const struct template *template)
{
    LIST_EACH (leaver, &template->templates->leavers, struct leaver, link)
        if (leaver->version == template->version)
            return true;
    return false;
}

/* Fills those that it can. Returns the next if the template has to be loaded for it. */
static struct template_order *fill_orders(struct template *template)
{
    while (!list_empty(&template->orders) && template->state != TEMPLATE_LOADING) {
        struct template_order *order = LIST_FIRST(&template->orders, struct template_order, link);
        uint64_t spare_gpus = template_spare_gpus(template);

        if (spare_gpus && order->gpu_mask && order->gpu_mask != spare_gpus)
            drop_spare(template);
        if (template->state == TEMPLATE_EMPTY && !gets_spare(template, order))
            return order;
        if (has_leaver(template))
            break;
        fill(template, order);
    }
    return NULL;
}

/* ---- Loading ---- */

static const struct process_events process_events, spare_events;

/* `process` is NULL if there is no stem, or if that failed. A fresh process then fails in this
 * app's own words. */
static void begin_import(struct template *template, struct process *process)
{
    template->process = process ? process : interpreter_start_worker(template, template->gpu_mask);
    if (template->process) {
        process_adopt(template->process, &process_events, template);
        process_set_deadline(template->process, template->hang_timeout_ns);
        order_import(template, template->process, !settings_bool(template->templates->settings->flags, "no_fork"));
    } else {
        char *error = describe_spawn_error();
        fail(template, error);
        free(error);
    }
}

static void on_stem_process(struct template_order *order, struct process *process,
                            const struct launch_failure *failure)
{
    struct template *template = CONTAINER_OF(order, struct template, stem_order);

    (void)failure;
    if (process && template->stem->state != TEMPLATE_UNFORKABLE)
        template->gpu_mask = template->stem->gpu_mask;
    begin_import(template, process);
}

static void enter_loading(struct template *template, uint64_t gpu_mask)
{
    template->state = TEMPLATE_LOADING;
    template->gpu_mask = gpu_mask;
    template->began_ns = uv_hrtime();
}

static void advance(struct template *template)
{
    const struct template_order *order = fill_orders(template);
    struct template *stem = template->stem;

    if (!order)
        return;
    enter_loading(template, order->gpu_mask);
    if (!stem) {
        begin_import(template, NULL);
        return;
    }
    template->stem_order.gpu_mask = order->gpu_mask;
    template->stem_order.on_process = on_stem_process;
    list_append(&stem->orders, &template->stem_order.link);
    if (fill_orders(stem)) {
        enter_loading(stem, template->gpu_mask);
        begin_import(stem, NULL);
    }
}

void template_order(struct template *template, struct template_order *order)
{
    list_append(&template->orders, &order->link);
    advance(template);
}

void template_unload(struct template *template)
{
    if (!template->is_describing)
        drop_spare(template);
    process_discard(template->process);
    template->process = NULL;
    template->state = TEMPLATE_EMPTY;
}

bool template_leave_library(struct template *template, json_t *message)
{
    const char *obstacle = json_string_value(json_object_get(message, "fork_blocker"));
    json_t *culprit = json_object_get(message, "culprit");

    if (!obstacle || !json_is_string(culprit) || json_array_size(template->left) == LEFT_MAX)
        return false;
    json_array_append(template->left, culprit);
    if (!template->is_stem)
        log_info("%s: each replica imports %s for itself, because that import %s",
                 template->app_name, json_string_value(culprit), obstacle);
    return true;
}

static void on_loaded(struct template *template, json_t *message)
{
    const char *obstacle = json_string_value(json_object_get(message, "fork_blocker"));

    if (settings_bool(template->templates->settings->flags, "no_fork"))
        alloc_replace(&template->obstacle, alloc_string("--no-fork was given"));
    else if (obstacle && !template_leave_library(template, message))
        alloc_replace(&template->obstacle, alloc_format("its import %s", obstacle));

    if (template->obstacle || obstacle) {
        drop_spare(template);
        template->state = template->obstacle ? TEMPLATE_UNFORKABLE : TEMPLATE_EMPTY;
        template->spare = template->process;
        template->spare_ns = template->obstacle ? uv_hrtime() - template->began_ns : 0;
        template->spare_uses_cuda = json_is_true(json_object_get(message, "uses_cuda"));
        template->process = NULL;
        process_adopt(template->spare, &spare_events, template);
        if (json_is_true(json_object_get(message, "is_spoilt")))
            drop_spare(template);
    } else {
        template->state = TEMPLATE_FORKING;
        process_adopt(template->process, &process_events, template); /* It lifts the limit. */
    }
    advance(template);
}

static void hear_failure(struct template *template, const char *op, json_t *message)
{
    const char *error = json_string_value(json_object_get(message, "error"));

    if (!strcmp(op, "failed") && error) {
        alloc_replace(&template->error, alloc_string(error));
        template->ran_out_of_gpu_memory =
            json_is_true(json_object_get(message, "out_of_gpu_memory"));
    }
}

/* The caller frees it. */
static char *take_error(struct template *template, const char *how)
{
    char *error = template->error ? template->error : alloc_format("its process %s", how);

    template->error = NULL;
    return error;
}

static void on_control(void *owner, const char *op, json_t *message)
{
    struct template *template = owner;

    hear_failure(template, op, message);
    if (!strcmp(op, "loaded") && template->state == TEMPLATE_LOADING)
        on_loaded(template, message);
    else if (!strcmp(op, "wrong_adapter"))
        report(template, message, NULL);
}

static void on_process_exit(void *owner, const char *how)
{
    struct template *template = owner;
    char *error = take_error(template, how);

    template->process = NULL;
    if (template->state == TEMPLATE_LOADING) {
        fail(template, error);
    } else {
        log_warning("%s has lost its template, and will import again for its next replica: %s",
                    template->app_name, error);
        template->state = TEMPLATE_EMPTY;
    }
    free(error);
}

static const struct process_events process_events = {on_control, NULL, on_process_exit};

/* ---- Describing ---- */

static void on_spare_control(void *owner, const char *op, json_t *message)
{
    struct template *template = owner;
    bool was_misjudged = !strcmp(op, "wrong_adapter");

    hear_failure(template, op, message);
    if (!template->is_describing || (!was_misjudged && strcmp(op, "described") != 0))
        return;
    template->is_describing = false;
    template->spare_ns += uv_hrtime() - template->began_ns;
    template->spare_uses_cuda = json_is_true(json_object_get(message, "uses_cuda"));
    process_adopt(template->spare, &spare_events, template); /* It lifts the limit. */
    if (was_misjudged)
        template_unload(template);
    else
        json_object_set_new(json_object_get(message, "app"), "import_bytes",
                            json_integer((json_int_t)memory_anonymous_bytes(template->spare->pid)));
    report(template, message, NULL);
}

static void on_spare_exit(void *owner, const char *how)
{
    struct template *template = owner;
    char *error = take_error(template, how);

    template->spare = NULL;
    if (template->is_describing) {
        template->is_describing = false;
        template_unload(template);
        report(template, NULL, &(struct launch_failure){error, template->ran_out_of_gpu_memory});
    }
    free(error);
}

static const struct process_events spare_events = {on_spare_control, NULL, on_spare_exit};

static void on_describer(struct template_order *order, struct process *process,
                         const struct launch_failure *failure)
{
    struct template *template = CONTAINER_OF(order, struct template, describer_order);

    if (!process) {
        report(template, NULL, failure);
        return;
    }
    template->spare = process;
    template->spare_ns = order->head_start_ns;
    template->is_describing = true;
    template->began_ns = uv_hrtime();
    process_adopt(process, &spare_events, template);
    process_set_deadline(process, template->hang_timeout_ns);
    process_send(process,
                 json_pack("{ss sb}", "op", "describe", "share_weights", template->shares_weights),
                 -1);
}

void templates_describe(struct templates *templates, const struct spec_app *app, uint32_t threads,
                        uint64_t gpu_mask, bool shares_weights, template_report *tell,
                        void *context)
{
    struct template *template = template_new(
        templates, app, &app->guess, interpreter_environment(templates, &app->guess, threads),
        interpreter_count_gpus(templates, &app->guess, (unsigned)__builtin_popcountll(gpu_mask)));

    give_stem(template, app);
    template->shares_weights = shares_weights;
    template->report = tell;
    template->report_context = context;
    template->describer_order.gpu_mask = gpu_mask;
    template->describer_order.on_process = on_describer;
    template_order(template, &template->describer_order);
}

/* ---- Leavers ---- */

static void on_leaver_control(void *owner, const char *op, json_t *message)
{
    (void)owner, (void)op, (void)message;
}

static void on_leaver_exit(void *owner, const char *how)
{
    struct leaver *leaver = owner;

    (void)how;
    list_remove(&leaver->link);
    LIST_EACH (template, &leaver->templates->all, struct template, link)
        advance(template);
    free(leaver);
}

void template_dismiss(struct template *template, struct process *process)
{
    static const struct process_events events = {on_leaver_control, NULL, on_leaver_exit};
    struct leaver *leaver = alloc_zeroed(1, sizeof *leaver);

    *leaver = (struct leaver){
        .templates = template->templates, .process = process, .version = template->version};
    list_append(&template->templates->leavers, &leaver->link);
    process_adopt(process, &events, leaver);
    process_ask_to_exit(process);
}

/* ---- Using ---- */

static void add_user(struct template *template, const struct spec_app *app)
{
    template->users++;
    if (template->snapshot)
        return;
    template->snapshot = json_incref(app->snapshot);
    if (template->process && !template->is_stem)
        process_send(template->process,
                     json_pack("{ss sO?}", "op", "remember", "snapshot", template->snapshot), -1);
}

static struct template *use(struct template *template, const struct spec_app *app,
                            const struct spec_deployment *deployment)
{
    template->hang_timeout_ns = deployment->hang_timeout_ns;
    add_user(template, app);
    if (template->stem)
        add_user(template->stem, app);
    return template;
}

struct template *templates_use(struct templates *templates, const struct spec_app *app,
                               const struct spec_deployment *deployment)
{
    const struct spec_template *spec = &deployment->template;
    json_t *env = interpreter_environment(templates, spec, deployment->threads);
    unsigned gpu_count = interpreter_count_gpus(templates, spec, deployment->planned->resources.gpus);

    LIST_EACH (template, &templates->all, struct template, link) {
        if (!template->is_stem && imports_alike(template, app->version, spec, env, gpu_count) &&
            json_equal(template->spec.code, spec->code)) {
            json_decref(env);
            return use(template, app, deployment);
        }
    }
    struct template *template = template_new(templates, app, spec, env, gpu_count);
    give_stem(template, app);
    return use(template, app, deployment);
}

void template_release(struct template *template)
{
    struct template *stem = template->stem;

    if (--template->users == 0)
        template_free(template);
    if (stem && --stem->users == 0)
        template_free(stem);
}

void templates_init(struct templates *templates, struct processes *processes,
                    const struct gpus *gpus, const struct settings *settings)
{
    *templates = (struct templates){.processes = processes, .gpus = gpus, .settings = settings};
    list_init(&templates->all);
    list_init(&templates->leavers);
}

void launcher_drop_unused(struct templates *templates)
{
    LIST_EACH (template, &templates->all, struct template, link)
        if (!template->users)
            template_free(template);
}

void launcher_drop_standbys(struct templates *templates, bool only_on_gpus)
{
    LIST_EACH (template, &templates->all, struct template, link)
        if (!template->report && (template->spare_uses_cuda || !only_on_gpus))
            drop_spare(template);
}

void templates_fini(struct templates *templates)
{
    LIST_EACH (template, &templates->all, struct template, link)
        template_free(template);
    LIST_EACH (leaver, &templates->leavers, struct leaver, link) {
        process_adopt(leaver->process, NULL, NULL); /* The keeper sees it out. */
        free(leaver);
    }
}
