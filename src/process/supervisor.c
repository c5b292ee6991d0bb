#include "process/supervisor.h"

#include "base/alloc.h"
#include "base/log.h"
#include "base/units.h"
#include "machine/process_tree.h"
#include "process/cleanup.h"
#include "wire/wire.h"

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

/* Takes `message`. */
static void send_to_core(json_t *message)
{
    char *text = json_dumps(message, JSON_COMPACT);

    if (text)
        wire_send_control(WIRE_FD, bytes_from(text));
    free(text);
    json_decref(message);
}

/* Runs in a new child. The "hello" is sent here so that the core can kill a program that hangs
 * before its first message. */
_Noreturn static void exec_child(json_t *message, const char *folder, int fd)
{
    json_t *words = json_object_get(message, "argv"), *value;
    const char **argv = alloc_zeroed(json_array_size(words) + 1, sizeof *argv);
    const char *name;
    size_t index;

    json_array_foreach (words, index, value)
        argv[index] = json_string_value(value);
    json_object_foreach (json_object_get(message, "env"), name, value)
        setenv(name, json_string_value(value), 1);

    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* In case the supervisor itself is killed. */
    dup2(fd, WIRE_FD);
    send_to_core(json_pack("{ss si}", "op", "hello", "pid", getpid()));

    bool is_in_folder = !folder || !chdir(folder);
    if (is_in_folder && argv[0])
        execvp(argv[0], (char **)argv);
    json_t *error = json_sprintf("cannot %s %s: %s", is_in_folder ? "run" : "work in",
                                 is_in_folder ? argv[0] : folder, strerror(errno));
    send_to_core(json_pack("{ss so}", "op", "failed", "error", error));
    _exit(127);
}

/* Handles one message. Returns false once the core has gone. */
static bool handle_message(struct buffer *input, char **socket_path, struct cleanup *cleanup)
{
    struct wire_frame frame;
    int fd = -1;

    if (wire_receive(WIRE_FD, input, &frame, &fd))
        return false;
    json_t *message = json_loadb(frame.payload.data, frame.payload.size, 0, NULL);
    const char *op = "", *path = NULL, *folder = NULL;
    pid_t pid = 0, descendant = 0;
    json_int_t start_ticks = 0;
    json_unpack(message, "{ss s?i s?s s?s s?i s?I}", "op", &op, "pid", &pid, "path", &path,
                "folder", &folder, "descendant", &descendant, "start_ticks", &start_ticks);

    if (!strcmp(op, "spawn") && fd >= 0) {
        pid_t child = fork();
        if (child == 0)
            exec_child(message, folder, fd);
        if (child < 0) /* The core sees the socket close. */
            log_error("cannot start a process: %s", strerror(errno));
        close(fd);
    } else if (!strcmp(op, "unlink_on_exit") && path) {
        alloc_replace(socket_path, alloc_string(path));
    } else if (!strcmp(op, "temp_folder") && folder) {
        /* The folder is made here so that it cannot leak, whenever the core is killed. */
        if (mkdir(folder, S_IRWXU) && errno != EEXIST)
            log_error("cannot make %s: %s", folder, strerror(errno));
        cleanup_add_folder(cleanup, pid, folder);
    } else if (!strcmp(op, "descendant")) {
        cleanup_add_descendant(cleanup, pid, descendant, (uint64_t)start_ticks);
    } else if (!strcmp(op, "allow_grace")) {
        cleanup_allow_grace(cleanup, pid);
    } else if (process_is_our_child(pid)) {
        process_tree_kill(pid);
    }
    if (pid && !process_is_our_child(pid)) /* The child exited before the message came. */
        cleanup_on_exit(cleanup, pid);
    json_decref(message);
    return true;
}

static void report_exits(struct cleanup *cleanup)
{
    for (;;) {
        siginfo_t info = {0};
        if (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) || !info.si_pid)
            return;

        int status = 0;
        kill(-info.si_pid, SIGKILL);
        waitpid(info.si_pid, &status, 0);
        send_to_core(json_pack("{ss si si}", "op", "exited", "pid", info.si_pid, "status", status));
        cleanup_on_exit(cleanup, info.si_pid);
    }
}

static bool kill_unless_in_grace(pid_t child, pid_t parent, void *cleanup)
{
    (void)parent;
    if (!cleanup_is_in_grace(cleanup, child))
        process_tree_kill(child);
    return false;
}

/* A child that dies may leave us children of its own, so this repeats until there are none. */
static void kill_descendants(void)
{
    do {
        while (waitpid(-1, NULL, WNOHANG) > 0)
            continue;
        process_tree_walk("", getpid(), kill_unless_in_grace, &(struct cleanup){0});
    } while (waitpid(-1, NULL, 0) > 0);
}

/* Polls `sources`, the first of which is the signalfd for SIGCHLD, and reports any exits. */
static void poll_once(struct pollfd *sources, nfds_t count, int timeout_ms, struct cleanup *cleanup)
{
    struct signalfd_siginfo ignored;

    poll(sources, count, timeout_ms);
    if (sources[0].revents && read(sources[0].fd, &ignored, sizeof ignored) > 0)
        report_exits(cleanup);
}

/* Adds the folder that python/hotdesk/worker/template/host.py makes beside the socket. */
static void add_scratch_folder(struct cleanup *cleanup, const char *socket_path)
{
    const char *suffix = strrchr(socket_path, '.');
    char *path = alloc_format("%.*s.files", (int)(suffix ? suffix - socket_path : 0), socket_path);

    cleanup_add_folder(cleanup, getpid(), path);
    free(path);
}

int supervisor_main(void)
{
    /* Only the core decides when the supervisor ends. */
    sigset_t all, child_exits;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    sigemptyset(&child_exits);
    sigaddset(&child_exits, SIGCHLD);

    int signals = signalfd(-1, &child_exits, SFD_CLOEXEC);
    if (signals < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1)) {
        log_error("the keeper process cannot supervise children here: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    prctl(PR_SET_NAME, SUPERVISOR_NAME);

    struct buffer input = {0};
    char *socket_path = NULL;
    struct cleanup cleanup = {0};
    for (bool has_core = true; has_core;) {
        struct pollfd sources[] = {{signals, POLLIN, 0}, {WIRE_FD, POLLIN, 0}};

        poll_once(sources, COUNT_OF(sources), cleanup_kill_overdue(&cleanup), &cleanup);
        if (sources[1].revents)
            has_core = handle_message(&input, &socket_path, &cleanup);
    }
    if (socket_path)
        unlink(socket_path);
    process_tree_walk("", getpid(), kill_unless_in_grace, &cleanup);
    for (int timeout_ms; (timeout_ms = cleanup_kill_overdue(&cleanup)) >= 0;)
        poll_once(&(struct pollfd){signals, POLLIN, 0}, 1, timeout_ms, &cleanup);
    kill_descendants();
    if (socket_path)
        add_scratch_folder(&cleanup, socket_path);
    cleanup_fini(&cleanup);
    free(socket_path);
    buffer_fini(&input);
    return EXIT_SUCCESS;
}
