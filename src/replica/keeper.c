#include "replica/keeper.h"

#include "base/alloc.h"
#include "base/log.h"
#include "replica/wire.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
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
static bool obey(struct buffer *input, char **leftover)
{
    struct wire_frame frame;
    int fd = -1;

    if (wire_receive(WIRE_FD, input, &frame, &fd))
        return false;
    json_t *order = json_loadb(frame.payload.data, frame.payload.size, 0, NULL);
    pid_t victim = (pid_t)json_integer_value(json_object_get(order, "pid"));
    const char *path = json_string_value(json_object_get(order, "path"));

    if (path) {
        alloc_replace(leftover, alloc_string(path));
    } else if (fd >= 0) {
        pid_t child = fork();
        if (child == 0)
            become(order, fd);
        if (child < 0) /* The core sees the socket close. */
            log_error("cannot start a process: %s", strerror(errno));
        close(fd);
    } else if (is_child(victim)) {
        kill_with_group(victim);
    }
    json_decref(order);
    return true;
}

static void report_exits(void)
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
    }
}

static void kill_children(void)
{
    DIR *processes = opendir("/proc");
    if (!processes)
        return;
    for (const struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (is_child(pid))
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
        kill_children();
    } while (waitpid(-1, NULL, 0) > 0);
}

/* The folder that python/hotdesk/worker/host.py makes beside the socket. It holds only files. */
static void remove_scratch(const char *socket_path)
{
    const char *suffix = strrchr(socket_path, '.');
    char *path = alloc_format("%.*s.files", (int)(suffix ? suffix - socket_path : 0), socket_path);
    DIR *folder = opendir(path);

    if (folder) {
        for (const struct dirent *entry; (entry = readdir(folder));)
            unlinkat(dirfd(folder), entry->d_name, 0);
        closedir(folder);
        rmdir(path);
    }
    free(path);
}

int keeper_main(void)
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
    prctl(PR_SET_NAME, KEEPER_NAME);

    struct buffer input = {0};
    char *leftover = NULL;
    for (bool has_core = true; has_core;) {
        struct pollfd sources[] = {{WIRE_FD, POLLIN, 0}, {signals, POLLIN, 0}};
        struct signalfd_siginfo ignored;

        poll(sources, 2, -1);
        if (sources[1].revents && read(signals, &ignored, sizeof ignored) > 0)
            report_exits();
        if (sources[0].revents)
            has_core = obey(&input, &leftover);
    }
    if (leftover)
        unlink(leftover);
    kill_descendants();
    if (leftover)
        remove_scratch(leftover);
    free(leftover);
    buffer_fini(&input);
    return EXIT_SUCCESS;
}
