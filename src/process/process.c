#include "process/process.h"

#include "base/alloc.h"
#include "base/log.h"
#include "base/relay.h"
#include "base/units.h"
#include "process/supervisor.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define FORK_TIMEOUT_NS SECONDS(10)
#define LIMIT_MIN_NS SECONDS(10)
#define OVERDUE "was killed, since it hung as it loaded. --hang-timeout sets the time"

/* ---- One process ---- */

static void finish(struct process *process, const char *how)
{
    if (process->is_gone)
        return;
    process->is_gone = true;
    channel_close(&process->channel);
    if (process->events)
        process->events->on_exit(process->owner, how);
}

void process_kill(struct process *process)
{
    process->is_killed = true;
    if (process->pid && !process->is_gone)
        channel_send_control(&process->processes->channel,
                             json_pack("{ss si}", "op", "kill", "pid", process->pid), -1);
}

static void on_control(struct channel *channel, const char *op, json_t *message)
{
    struct process *process = (struct process *)channel;

    if (!process->pid && !strcmp(op, "hello")) {
        process->pid = (pid_t)json_integer_value(json_object_get(message, "pid"));
        if (process->is_killed)
            process_kill(process);
    }
    const char *folder = json_string_value(json_object_get(message, "folder"));
    if (process->pid && folder && !strcmp(op, "holds"))
        channel_send_control(
            &process->processes->channel,
            json_pack("{ss si ss}", "op", "hold", "pid", process->pid, "folder", folder), -1);
    else if (process->events)
        process->events->on_control(process->owner, op, message);
}

static void on_frame(struct channel *channel, const struct wire_frame *frame)
{
    struct process *process = (struct process *)channel;

    if (process->events && process->events->on_frame)
        process->events->on_frame(process->owner, frame);
}

static void on_broken(struct channel *channel)
{
    struct process *process = (struct process *)channel;

    /* If it is exiting anyway, the kill leaves its status as it is. */
    if (process->pid)
        process_kill(process);
    else
        finish(process, "ended before it could start");
}

/* It stays in the list until here, so that walking the list is safe whatever the owners do. */
static void on_closed(struct channel *channel)
{
    struct process *process = (struct process *)channel;
    list_remove(&process->link);
    free(process);
}

/* Gives the new process's socket to `maker`, along with `order`, which it takes. */
static struct process *order_from(struct processes *processes, struct channel *maker, json_t *order)
{
    static const struct channel_events events = {on_control, on_frame, on_broken, on_closed};
    struct process *process = alloc_zeroed(1, sizeof *process);

    int fd = channel_open(&process->channel, maker->poll.loop, &events);
    if (fd < 0) {
        json_decref(order);
        free(process);
        errno = -fd;
        return NULL;
    }
    process->processes = processes;
    list_append(&processes->all, &process->link);

    int error = channel_send_control(maker, order, fd);
    close(fd);
    if (error) {
        finish(process, NULL);
        errno = -error;
        return NULL;
    }
    return process;
}

struct process *process_spawn(struct processes *processes, json_t *argv, json_t *env)
{
    json_t *order = json_pack("{ss so sO*}", "op", "spawn", "argv", argv, "env", env);
    return order_from(processes, &processes->channel, order);
}

struct process *process_fork(struct process *template)
{
    struct process *copy =
        order_from(template->processes, &template->channel, json_pack("{ss}", "op", "fork"));

    if (copy) {
        copy->template_pid = template->pid;
        copy->ordered_ns = uv_hrtime();
    }
    return copy;
}

void processes_kill_overdue(struct processes *processes, uint64_t now_ns)
{
    LIST_EACH (process, &processes->all, struct process, link) {
        if (process->deadline_ns && process->deadline_ns <= now_ns && !process->is_killed) {
            process->is_overdue = true;
            process_kill(process);
        }
    }
    LIST_EACH (copy, &processes->all, struct process, link) {
        if (copy->pid || !copy->template_pid || now_ns < copy->ordered_ns + FORK_TIMEOUT_NS)
            continue;
        LIST_EACH (template, &processes->all, struct process, link) {
            if (template->pid == copy->template_pid && !template->is_killed) {
                log_warning("a template (pid %d) has not forked within %.0f s, and is killed",
                            template->pid, units_seconds(FORK_TIMEOUT_NS));
                process_kill(template);
            }
        }
    }
}

void process_adopt(struct process *process, const struct process_events *events, void *owner)
{
    process->events = events;
    process->owner = owner;
    process->deadline_ns = 0;
}

void process_set_deadline(struct process *process, uint64_t hang_timeout_ns)
{
    process->deadline_ns = units_after(uv_hrtime(), units_max(hang_timeout_ns, LIMIT_MIN_NS));
}

void process_ask_to_exit(struct process *process)
{
    process_send(process, json_pack("{ss}", "op", "leave"), -1);
    channel_send_control(&process->processes->channel,
                         json_pack("{ss si}", "op", "dismiss", "pid", process->pid), -1);
}

void process_discard(struct process *process)
{
    if (process) {
        process_adopt(process, NULL, NULL);
        process_kill(process);
    }
}

void process_send(struct process *process, json_t *message, int fd)
{
    int error = channel_send_control(&process->channel, message, fd);
    if (error) {
        log_error("cannot instruct a process: %s",
                  error == -EILSEQ ? "an argument or a path is not UTF-8" : strerror(-error));
        process_kill(process);
    }
}

/* ---- The keeper ---- */

static char *describe_exit(int status)
{
    if (!WIFSIGNALED(status))
        return alloc_format("exited with status %d", WEXITSTATUS(status));
    return alloc_format("was killed by signal %d (%s)", WTERMSIG(status),
                        WTERMSIG(status) == SIGKILL ? "SIGKILL, as when memory runs out"
                                                    : strsignal(WTERMSIG(status)));
}

/* Linear in the number of processes. */
static void on_supervisor_report(struct channel *channel, const char *op, json_t *message)
{
    struct processes *processes = CONTAINER_OF(channel, struct processes, channel);
    json_int_t pid = json_integer_value(json_object_get(message, "pid"));
    char *how = describe_exit((int)json_integer_value(json_object_get(message, "status")));

    (void)op;
    LIST_EACH (process, &processes->all, struct process, link) {
        if (!process->pid || process->pid == pid) /* Its hello may be unread too. */
            channel_drain(&process->channel);
        if (process->pid == pid)
            finish(process, process->is_overdue ? OVERDUE : how);
    }
    free(how);
}

static void on_supervisor_broken(struct channel *channel)
{
    struct processes *processes = CONTAINER_OF(channel, struct processes, channel);

    /* Its children have died with it, but not theirs. */
    LIST_EACH (process, &processes->all, struct process, link)
        if (process->pid > 1 && !process->is_gone)
            kill(-process->pid, SIGKILL);
    processes->on_supervisor_lost(processes);
}

static void on_supervisor_closed(struct channel *channel)
{
    (void)channel;
}

static void on_supervisor_exit(uv_process_t *keeper, int64_t status, int signal)
{
    (void)status, (void)signal;
    uv_close((uv_handle_t *)keeper, NULL);
}

int processes_start(struct processes *processes, uv_loop_t *loop,
                    void (*on_supervisor_lost)(struct processes *))
{
    static const struct channel_events events = {on_supervisor_report, NULL, on_supervisor_broken,
                                                 on_supervisor_closed};
    char program[PATH_MAX];
    int error = uv_exepath(program, &(size_t){sizeof program});
    if (error)
        return error;

    *processes = (struct processes){.on_supervisor_lost = on_supervisor_lost};
    list_init(&processes->all);
    int fd = channel_open(&processes->channel, loop, &events);
    if (fd < 0)
        return fd;

    /* A session of its own keeps Ctrl-C from the replicas, which have requests to finish. */
    uv_process_options_t options = {
        .file = program,
        .args = (char *[]){SUPERVISOR_NAME, NULL},
        .flags = UV_PROCESS_DETACHED,
        .exit_cb = on_supervisor_exit,
        .stdio_count = WIRE_FD + 1,
        .stdio = (uv_stdio_container_t[]){{.flags = UV_IGNORE},
                                          {UV_INHERIT_FD, .data.fd = relay_child_fd(STDOUT_FILENO)},
                                          {UV_INHERIT_FD, .data.fd = relay_child_fd(STDERR_FILENO)},
                                          {UV_INHERIT_FD, .data.fd = fd}},
    };
    error = uv_spawn(loop, &processes->supervisor, &options);
    close(fd);
    if (error) {
        uv_close((uv_handle_t *)&processes->supervisor, NULL);
        channel_close(&processes->channel);
    }
    return error;
}

void processes_unlink_on_exit(struct processes *processes, const char *path)
{
    json_t *order = json_pack("{ss ss}", "op", "bequeath", "path", path);
    channel_send_control(&processes->channel, order, -1);
}

void processes_stop(struct processes *processes)
{
    channel_close(&processes->channel);
    LIST_EACH (process, &processes->all, struct process, link) {
        process_adopt(process, NULL, NULL);
        finish(process, NULL);
    }
}
