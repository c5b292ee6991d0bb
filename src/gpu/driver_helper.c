#include "gpu/driver_helper.h"

#include "base/alloc.h"
#include "machine/cuda.h"
#include "machine/gpu_numbers.h"
#include "machine/visible.h"
#include "wire/wire.h"

#include <fcntl.h>
#include <jansson.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

static struct nvml nvml;
static char *start_error; /* If there is one, it is the answer to every order. */

/* Takes `message`. */
static void say(json_t *message)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    char *text = json_dumps(message, JSON_COMPACT);

    pthread_mutex_lock(&mutex);
    if (!text || wire_send_control(WIRE_FD, bytes_from(text)))
        _exit(EXIT_FAILURE);
    pthread_mutex_unlock(&mutex);
    free(text);
    json_decref(message);
}

/* Takes `error`, which may quote a path, and so need not be UTF-8. */
static json_t *as_text(char *error)
{
    for (char *at = error; *at; at++)
        if (*at < ' ' || *at > '~')
            *at = '?';
    json_t *text = json_string(error);
    free(error);
    return text;
}

/* Takes `order`, and `error`, which may be NULL. What is to be said is already in `order`. */
static void answer(json_t *order, char *error)
{
    json_object_set_new(order, "op", json_string("answer"));
    json_object_set_new(order, "is_unfit", json_boolean(start_error));
    if (error)
        json_object_set_new(order, "error", as_text(error));
    say(order);
}

static bool is_op(json_t *order, const char *op)
{
    const char *given = json_string_value(json_object_get(order, "op"));
    return given && !strcmp(given, op);
}

/* ---- The sampler ---- */

static char *look(json_t *order, json_t *gpus)
{
    struct visible visible = {0};
    char *absence = cuda_load();

    if (absence)
        return absence;
    numbers_assign(&nvml);
    absence = visible_choose(&visible, &nvml, getenv("CUDA_VISIBLE_DEVICES"),
                             getenv("CUDA_DEVICE_ORDER"));
    for (unsigned i = 0; i < visible.count; i++) {
        const struct nvml_device *device = visible.devices[i];
        json_array_append_new(gpus, json_pack("{si si ss ss sI sb sb}", "index", (int)device->index,
                                              "number", (int)device->number, "uuid", device->uuid,
                                              "name", device->name, "total",
                                              (json_int_t)device->total_bytes, "exclusive",
                                              device->is_exclusive, "unified", device->is_unified));
    }
    json_object_set_new(order, "has_checkpoints", json_boolean(cuda_has_checkpoints()));
    if (visible.flawed)
        json_object_set_new(order, "left_out",
                            json_sprintf("GPU %u %s", visible.flawed->index, visible.flawed->flaw));
    return absence;
}

/* Returns whether it failed in a way that a fresh helper might not. */
static bool sample(const char *uuid, json_t *gpus)
{
    struct nvml_device *device = NULL;

    for (unsigned i = 0; uuid && i < nvml.count; i++)
        if (!strcmp(nvml.devices[i].uuid, uuid))
            device = &nvml.devices[i];
    char *fault = device ? nvml_sample(device) : alloc_string("the NVIDIA driver has lost it");
    if (fault) {
        json_array_append_new(gpus, json_pack("{so sb}", "fault", as_text(fault), "is_lost",
                                              device && device->is_lost));
        return device && !device->is_lost;
    }

    json_t *processes = json_array();
    for (unsigned i = 0; i < device->process_count; i++) {
        const struct nvml_process *process = &device->processes[i];
        json_array_append_new(processes,
                              json_pack("[iiIi]", process->pid, process->group,
                                        (json_int_t)process->bytes, process->busy_percent));
    }
    json_array_append_new(gpus, json_pack("{sI si sb so}", "free", (json_int_t)device->free_bytes,
                                          "busy", device->busy_percent, "knows_whose",
                                          device->knows_whose, "processes", processes));
    return false;
}

static void obey_as_sampler(json_t *order)
{
    json_t *gpus = json_array(), *uuids = json_object_get(order, "uuids");
    char *error = is_op(order, "look") ? look(order, gpus) : NULL;
    size_t failures = 0;

    for (size_t i = 0; i < json_array_size(uuids); i++)
        failures += sample(json_string_value(json_array_get(uuids, i)), gpus);
    if (failures && failures == json_array_size(uuids))
        json_object_set(order, "error", json_object_get(json_array_get(gpus, 0), "fault"));
    json_object_set_new(order, "gpus", gpus);
    answer(order, error);
}

/* ---- The checkpointer ---- */

static char *park(json_t *order, pid_t pid)
{
    enum cuda_hitch hitch;

    if (json_is_true(json_object_get(order, "seek_children")) && cuda_is_used_by_children(pid)) {
        json_object_set_new(order, "is_intact", json_true());
        return alloc_string(DRIVER_HAS_CHILDREN);
    }
    char *error = cuda_park(pid, &hitch);
    json_object_set_new(order, "is_intact", json_boolean(hitch != CUDA_NO_HITCH));
    json_object_set_new(order, "is_busy", json_boolean(hitch == CUDA_BUSY));
    json_object_set_new(order, "has_no_context", json_boolean(hitch == CUDA_NO_CONTEXT));
    return error;
}

static void *move_memory(void *order)
{
    pid_t pid = (pid_t)json_integer_value(json_object_get(order, "pid"));

    answer(order, is_op(order, "park") ? park(order, pid) : cuda_wake(pid));
    return NULL;
}

static void obey_as_checkpointer(json_t *order)
{
    pthread_t thread;

    if (is_op(order, "start"))
        answer(order, NULL);
    else if (pthread_create(&thread, NULL, move_memory, order) == 0)
        pthread_detach(thread);
    else
        move_memory(order);
}

/* ---- The subject ---- */

static void obey_as_subject(json_t *order)
{
    const char *uuid = json_string_value(json_object_get(order, "uuid"));

    setenv("CUDA_VISIBLE_DEVICES", uuid ? uuid : "", 1);
    json_object_set_new(order, "pid", json_integer(getpid()));
    char *error = cuda_start();
    answer(order, error ? error : cuda_make_context());
}

/* ---- Any role ---- */

static char *start_role(const char *role)
{
    if (!strcmp(role, DRIVER_SAMPLER))
        return nvml_start(&nvml);

    char *error = cuda_load();
    if (error)
        return error;
    if (!cuda_has_checkpoints())
        return alloc_string("the driver has no checkpoints");
    return strcmp(role, DRIVER_CHECKPOINTER) ? NULL : cuda_start();
}

int driver_helper_main(const char *role)
{
    struct buffer input = {0};
    struct wire_frame frame;

    prctl(PR_SET_NAME, DRIVER_HELPER_NAME);
    signal(SIGPIPE, SIG_IGN); /* A process that dies in its checkpoint must not end the others'. */
    fcntl(WIRE_FD, F_SETFD, FD_CLOEXEC); /* The libraries may run nvidia-modprobe. */
    say(json_pack("{ss si}", "op", "hello", "pid", getpid()));

    /* The toolkit's stub prints a banner, and this may be the output of `--json`. */
    int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);
    if (nowhere >= 0)
        dup2(nowhere, STDOUT_FILENO);

    start_error = start_role(role);
    say(json_pack("{ss}", "op", "ready"));

    while (!wire_receive(WIRE_FD, &input, &frame, NULL)) {
        json_t *order = json_loadb(frame.payload.data, frame.payload.size, 0, NULL);
        if (start_error)
            answer(order, alloc_string(start_error));
        else if (!strcmp(role, DRIVER_SAMPLER))
            obey_as_sampler(order);
        else if (!strcmp(role, DRIVER_CHECKPOINTER))
            obey_as_checkpointer(order);
        else
            obey_as_subject(order);
    }
    _exit(EXIT_SUCCESS); /* The libraries' exit handlers could wait for a call that hangs. */
}
