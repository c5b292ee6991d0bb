#include "machine/process_tree.h"

#include "base/units.h"
#include "machine/children.h"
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

uint64_t process_cpu_ns(pid_t pid)
{
    struct timespec used;
    clockid_t clock;

    if (clock_getcpuclockid(pid, &clock) || clock_gettime(clock, &used))
        return 0;
    return SECONDS(used.tv_sec) + (uint64_t)used.tv_nsec;
}

bool process_is_stopped(pid_t pid)
{
    char folder[32], text[128];

    snprintf(folder, sizeof folder, "/proc/%d", pid);
    const char *state = read_stat(folder, text, sizeof text);
    return state && *state == 'T';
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

static void add_children(struct tree *tree, pid_t parent)
{
    pid_t *children;
    size_t count = children_list("", parent, &children);

    for (size_t i = 0; i < count && tree->count < EFFORT_PROCESSES_MAX; i++)
        tree->pids[tree->count++] = children[i];
    free(children);
}

static bool has_runnable_thread(pid_t pid)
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
    }
    if (threads)
        closedir(threads);
    return is_runnable;
}

struct cpu_use process_tree_cpu(pid_t head)
{
    struct tree tree = {{head}, 1};
    struct cpu_use effort = {0};

    for (size_t i = 0; i < tree.count; i++) {
        effort.cpu_ns += process_cpu_ns(tree.pids[i]) + read_reaped_ns(tree.pids[i]);
        effort.is_runnable |= has_runnable_thread(tree.pids[i]);
        add_children(&tree, tree.pids[i]);
    }
    return effort;
}
