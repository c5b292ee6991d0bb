#include "process/supervisor.h"

#include "base/alloc.h"
#include "base/log.h"
#include "base/units.h"
#include "process/cleanup.h"
#include "wire/wire.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

_Noreturn static void become(json_t *order, int fd)
{
    json_t *words = json_object_get(order, "argv"), *value;
    const char **argv = alloc_zeroed(json_array_size(words) + 1, sizeof *argv);
    const char *name;
    size_t index;

    json_array_foreach (words, index, value)
        argv[index] = json_string_value(value);
    json_object_foreach (json_object_get(order, "env"), name, value)
        setenv(name, json_string_value(value), 1);

    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* In case the keeper itself is killed. */
    dup2(fd, WIRE_FD);
    if (argv[0])
        execv(argv[0], (char **)argv);
    log_error("cannot run %s: %s", argv[0] ? argv[0] : "nothing", strerror(errno));
    _exit(127);
}

/* Until it is reaped, a child's pid cannot come to mean another process. */
static bool is_child(pid_t pid)
{
    siginfo_t info;
    return pid > 0 && waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

static void kill_with_group(pid_t child)
{
    kill(-child, SIGKILL);
    kill(child, SIGKILL);
}

/* Returns false once the core has gone. */
static bool obey(struct buffer *input, char **leftover, struct wards *wards)
{
    struct wire_frame frame;
    int fd = -1;

    if (wire_receive(WIRE_FD, input, &frame, &fd))
        return false;
    json_t *order = json_loadb(frame.payload.data, frame.payload.size, 0, NULL);
    pid_t subject = (pid_t)json_integer_value(json_object_get(order, "pid"));
    const char *path = json_string_value(json_object_get(order, "path"));
    const char *folder = json_string_value(json_object_get(order, "folder"));
    const char *op = json_string_value(json_object_get(order, "op"));

    if (path) {
        alloc_replace(leftover, alloc_string(path));
    } else if (fd >= 0) {
        pid_t child = fork();
        if (child == 0)
            become(order, fd);
        if (child < 0) /* The core sees the socket close. */
            log_error("cannot start a process: %s", strerror(errno));
        close(fd);
    } else if (folder) {
        /* Made here, it cannot exist without our knowing, whenever the core is killed. */
        if (mkdir(folder, S_IRWXU) && errno != EEXIST)
            log_error("cannot make %s: %s", folder, strerror(errno));
        wards_hold_folder(wards, subject, folder);
        if (!is_child(subject))
            wards_note_exit(wards, subject);
    } else if (is_child(subject)) {
        if (op && !strcmp(op, "dismiss"))
            wards_dismiss(wards, subject);
        else
            kill_with_group(subject);
    }
    json_decref(order);
    return true;
}

static void report_exits(struct wards *wards)
{
    for (;;) {
        siginfo_t info = {0};
        if (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) || !info.si_pid)
            return;

        int status = 0;
        kill(-info.si_pid, SIGKILL);
        waitpid(info.si_pid, &status, 0);
        char *report =
            alloc_format("{\"op\":\"exited\",\"pid\":%d,\"status\":%d}", info.si_pid, status);
        wire_send_control(WIRE_FD, bytes_from(report));
        free(report);
        wards_note_exit(wards, info.si_pid);
    }
}

static void kill_children(const struct wards *spared)
{
    DIR *processes = opendir("/proc");
    if (!processes)
        return;
    for (const struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (is_child(pid) && !wards_is_dismissed(spared, pid))
            kill_with_group(pid);
    }
    closedir(processes);
}

/* Each child that dies leaves us its own children, so this goes round until there are none. */
static void kill_descendants(void)
{
    do {
        while (waitpid(-1, NULL, WNOHANG) > 0)
            continue;
        kill_children(&(struct wards){0});
    } while (waitpid(-1, NULL, 0) > 0);
}

/* Waits for the next of `sources`, whose first tells of exits, or for the timeout. */
static void await_news(struct pollfd *sources, nfds_t count, int timeout_ms, struct wards *wards)
{
    struct signalfd_siginfo ignored;

    poll(sources, count, timeout_ms);
    if (sources[0].revents && read(sources[0].fd, &ignored, sizeof ignored) > 0)
        report_exits(wards);
}

/* The folder that python/hotdesk/worker/template/host.py makes beside the socket. */
static void hold_scratch(struct wards *wards, const char *socket_path)
{
    const char *suffix = strrchr(socket_path, '.');
    char *path = alloc_format("%.*s.files", (int)(suffix ? suffix - socket_path : 0), socket_path);

    wards_hold_folder(wards, getpid(), path);
    free(path);
}

int supervisor_main(void)
{
    /* Only the core decides when the keeper ends. */
    sigset_t all, child_exits;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    sigemptyset(&child_exits);
    sigaddset(&child_exits, SIGCHLD);

    int signals = signalfd(-1, &child_exits, SFD_CLOEXEC);
    if (signals < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1)) {
        log_error("the keeper cannot watch over processes here: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    prctl(PR_SET_NAME, SUPERVISOR_NAME);

    struct buffer input = {0};
    char *leftover = NULL;
    struct wards wards = {0};
    for (bool has_core = true; has_core;) {
        struct pollfd sources[] = {{signals, POLLIN, 0}, {WIRE_FD, POLLIN, 0}};

        await_news(sources, COUNT_OF(sources), wards_kill_overdue(&wards), &wards);
        if (sources[1].revents)
            has_core = obey(&input, &leftover, &wards);
    }
    if (leftover)
        unlink(leftover);
    kill_children(&wards);
    for (int timeout_ms; (timeout_ms = wards_kill_overdue(&wards)) >= 0;)
        await_news(&(struct pollfd){signals, POLLIN, 0}, 1, timeout_ms, &wards);
    kill_descendants();
    if (leftover)
        hold_scratch(&wards, leftover);
    wards_fini(&wards);
    free(leftover);
    buffer_fini(&input);
    return EXIT_SUCCESS;
}
