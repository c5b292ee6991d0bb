#include "gpu/driver.h"

#include "base/alloc.h"
#include "gpu/driver_helper.h"

#include <stdlib.h>

/* One helper process. It is freed once it takes no new calls and has none left. */
struct driver_helper {
    struct driver *driver;
    struct process *process; /* NULL if it has died or never started; `failure` says which. */
    char *failure;
    uint64_t started_ns, ready_ns;
    size_t call_count;
};

struct call {
    struct list link;
    struct driver_helper *helper;
    json_int_t id;
    uint64_t asked_ns, timeout_ns;
    driver_done *done; /* May be NULL. */
    void *context;
};

static uint64_t deadline_of(const struct call *call)
{
    const struct driver_helper *helper = call->helper;

    if (!helper->process)
        return 0;
    if (!helper->ready_ns)
        return helper->started_ns + DRIVER_START_NS;
    return units_max(call->asked_ns, helper->ready_ns) + call->timeout_ns;
}

static struct call *first_due(struct driver *driver)
{
    struct call *first = NULL;

    LIST_EACH (call, &driver->calls, struct call, link)
        if (!first || deadline_of(call) < deadline_of(first))
            first = call;
    return first;
}

static void on_timer(uv_timer_t *timer);

static void set_timer(struct driver *driver)
{
    const struct call *call = first_due(driver);

    if (call)
        uv_timer_start(&driver->timer, on_timer, units_ms_until(deadline_of(call), uv_hrtime()), 0);
    else
        uv_timer_stop(&driver->timer);
}

static void on_died(void *owner, const char *how)
{
    (void)how;
    ((struct driver *)owner)->dying--;
}

static void free_if_unused(struct driver_helper *helper)
{
    static const struct process_events dying = {.on_exit = on_died};

    if (helper->call_count || helper == helper->driver->helper)
        return;
    if (helper->process) {
        helper->driver->dying++;
        process_adopt(helper->process, &dying, helper->driver);
        process_kill(helper->process);
    }
    free(helper->failure);
    free(helper);
}

/* Gives the helper no more calls. */
static void retire(struct driver_helper *helper)
{
    if (helper->driver->helper == helper)
        helper->driver->helper = NULL;
    free_if_unused(helper);
}

static void end_call(struct call *call, json_t *answer, const char *error)
{
    struct call ended = *call;
    struct driver *driver = call->helper->driver;

    list_remove(&call->link);
    free(call);
    ended.helper->call_count--;
    free_if_unused(ended.helper);
    set_timer(driver);
    if (ended.done)
        ended.done(ended.context, answer, error);
}

static void on_timer(uv_timer_t *timer)
{
    struct driver *driver = CONTAINER_OF(timer, struct driver, timer);
    struct call *call = first_due(driver);

    if (!call || deadline_of(call) > uv_hrtime()) {
        set_timer(driver);
        return;
    }
    struct driver_helper *helper = call->helper;
    uint64_t waited_ns = helper->ready_ns ? call->timeout_ns : DRIVER_START_NS;
    char *error = helper->failure ? alloc_string(helper->failure)
                                  : alloc_format("the NVIDIA driver did not answer within %.0f s",
                                                 units_seconds(waited_ns));
    json_t *answer =
        helper->failure || !helper->ready_ns ? json_pack("{sb}", "is_broken", true) : NULL;
    if (driver->helper == helper)
        driver->helper = NULL;
    end_call(call, answer, error);
    json_decref(answer);
    free(error);
}

static void on_control(void *owner, const char *op, json_t *message)
{
    struct driver_helper *helper = owner;
    json_int_t id = json_integer_value(json_object_get(message, "id"));

    if (!helper->ready_ns && !strcmp(op, "ready")) {
        helper->ready_ns = uv_hrtime();
        set_timer(helper->driver);
        return;
    }
    LIST_EACH (call, &helper->driver->calls, struct call, link) {
        if (call->helper == helper && call->id == id) {
            if (helper->driver->helper == helper &&
                json_is_true(json_object_get(message, "is_broken")))
                helper->driver->helper = NULL;
            end_call(call, message, json_string_value(json_object_get(message, "error")));
            return;
        }
    }
}

static void on_helper_exit(void *owner, const char *how)
{
    struct driver_helper *helper = owner;
    struct driver *driver = helper->driver;

    helper->process = NULL;
    helper->failure = alloc_format("the driver helper %s", how);
    retire(helper);
    set_timer(driver);
}

static struct driver_helper *start_helper(struct driver *driver)
{
    static const struct process_events events = {on_control, NULL, on_helper_exit};
    struct driver_helper *helper = alloc_zeroed(1, sizeof *helper);

    helper->driver = driver;
    helper->started_ns = uv_hrtime();
    if (driver->dying >= DRIVER_DYING_MAX) {
        helper->failure = alloc_format("%u helpers are stuck in the NVIDIA driver, and cannot be "
                                       "killed. See dmesg; the machine may need a restart",
                                       driver->dying);
        return helper;
    }
    /* For the supervisor, this path is the running build, even after a package upgrade. */
    json_t *argv = json_pack("[sss]", "/proc/self/exe", DRIVER_HELPER_NAME, driver->role);
    helper->process = process_spawn(driver->processes, NULL, argv, NULL);
    if (helper->process)
        process_adopt(helper->process, &events, helper);
    else
        helper->failure = alloc_format("the driver helper cannot start: %s", strerror(errno));
    return helper;
}

void driver_call(struct driver *driver, json_t *request, uint64_t timeout_ns, driver_done *done,
                 void *context)
{
    struct call *call = alloc_zeroed(1, sizeof *call);

    if (!driver->helper)
        driver->helper = start_helper(driver);
    *call = (struct call){.helper = driver->helper,
                          .id = ++driver->last_id,
                          .asked_ns = uv_hrtime(),
                          .timeout_ns = timeout_ns,
                          .done = done,
                          .context = context};
    list_append(&driver->calls, &call->link);
    call->helper->call_count++;

    json_object_set_new(request, "id", json_integer(call->id));
    if (call->helper->process)
        process_send(call->helper->process, request, -1);
    else
        json_decref(request);
    set_timer(driver);
}

void driver_forget(struct driver *driver, const void *context)
{
    LIST_EACH (call, &driver->calls, struct call, link)
        if (call->context == context)
            call->done = NULL;
}

void driver_dismiss(struct driver *driver)
{
    if (driver->helper)
        retire(driver->helper);
}

void driver_init(struct driver *driver, struct processes *processes, const char *role)
{
    *driver = (struct driver){.processes = processes, .role = role};
    list_init(&driver->calls);
    uv_timer_init(processes->channel.poll.loop, &driver->timer);
}

void driver_fini(struct driver *driver)
{
    driver_dismiss(driver);
    LIST_EACH (call, &driver->calls, struct call, link) {
        call->done = NULL;
        end_call(call, NULL, NULL);
    }
    uv_close((uv_handle_t *)&driver->timer, NULL);
}
