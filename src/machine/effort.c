#include "machine/effort.h"

#include "base/units.h"
#include "machine/kernel_file.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { FIELDS_FROM_STATE_TO_CUTIME = 13 }; /* See proc_pid_stat(5). */

struct tree {
    pid_t pids[EFFORT_PROCESSES_MAX];
    size_t count;
};

/* Returns its `stat` from the state on, or NULL. The name before that may hold anything. */
static const char *read_stat(const char *folder, char *text, size_t size)
{
    const char *rest = kernel_file_read(folder, "stat", text, size) ? strrchr(text, ')') : NULL;
    return rest && rest[1] ? rest + 2 : NULL;
}

static uint64_t read_own_ns(pid_t pid)
{
    struct timespec used;
    clockid_t clock;

    if (clock_getcpuclockid(pid, &clock) || clock_gettime(clock, &used))
        return 0;
    return SECONDS(used.tv_sec) + (uint64_t)used.tv_nsec;
}

static uint64_t read_reaped_ns(pid_t pid)
{
    char folder[32], text[512], *end;

    snprintf(folder, sizeof folder, "/proc/%d", pid);
    const char *field = read_stat(folder, text, sizeof text);
    for (int skipped = 0; field && skipped < FIELDS_FROM_STATE_TO_CUTIME; skipped++)
        field = strchr(field + 1, ' ');
    if (!field)
        return 0;
    uint64_t ticks = strtoull(field, &end, 10);
    ticks += strtoull(end, NULL, 10);
    return ticks * (SECONDS(1) / (uint64_t)sysconf(_SC_CLK_TCK));
}

static void add_children(struct tree *tree, const char *thread_folder)
{
    char text[EFFORT_PROCESSES_MAX * sizeof "4194304"], *next = text;

    if (!kernel_file_read(thread_folder, "children", text, sizeof text))
        return;
    for (long pid; tree->count < EFFORT_PROCESSES_MAX && (pid = strtol(next, &next, 10)) > 0;)
        tree->pids[tree->count++] = (pid_t)pid;
}

/* Adds their children to the tree, and returns whether any is runnable. */
static bool visit_threads(struct tree *tree, pid_t pid)
{
    char folder[64], text[128];
    bool is_runnable = false;

    snprintf(folder, sizeof folder, "/proc/%d/task", pid);
    DIR *threads = opendir(folder);
    for (const struct dirent *entry; threads && (entry = readdir(threads));) {
        long thread = strtol(entry->d_name, NULL, 10);
        if (thread <= 0)
            continue;
        snprintf(folder, sizeof folder, "/proc/%d/task/%ld", pid, thread);
        const char *state = read_stat(folder, text, sizeof text);
        is_runnable |= state && *state == 'R';
        add_children(tree, folder);
    }
    if (threads)
        closedir(threads);
    return is_runnable;
}

struct effort effort_read(pid_t head)
{
    struct tree tree = {{head}, 1};
    struct effort effort = {0};

    for (size_t i = 0; i < tree.count; i++) {
        effort.cpu_ns += read_own_ns(tree.pids[i]) + read_reaped_ns(tree.pids[i]);
        effort.is_runnable |= visit_threads(&tree, tree.pids[i]);
    }
    return effort;
}
