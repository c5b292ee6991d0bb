#include "machine/process_tree.h"

#include "base/alloc.h"
#include "base/units.h"
#include "machine/kernel_file.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { CPU_PROCESSES_MAX = 256 };

/* Fields of /proc/PID/stat, as proc_pid_stat(5) numbers them. */
enum { STAT_PPID = 4, STAT_PGRP = 5, STAT_CUTIME = 16, STAT_CSTIME = 17, STAT_STARTTIME = 22 };

/* ---- A single process ---- */

static struct process_stat read_stat(const char *folder)
{
    char text[512];
    uint64_t fields[STAT_STARTTIME + 1];
    /* "pid (name) state ...", where the name may hold anything. */
    char *rest = kernel_file_read(folder, "stat", text, sizeof text) ? strrchr(text, ')') : NULL;

    if (!rest || strlen(rest) < sizeof ") S ")
        return (struct process_stat){0};
    char state = rest[strlen(") ")];
    rest += strlen(") S ");
    for (size_t i = STAT_PPID; i < COUNT_OF(fields); i++)
        fields[i] = strtoull(rest, &rest, 10);
    return (struct process_stat){state, (pid_t)fields[STAT_PPID], (pid_t)fields[STAT_PGRP],
                                 fields[STAT_CUTIME] + fields[STAT_CSTIME], fields[STAT_STARTTIME]};
}

struct process_stat process_read_stat(pid_t pid)
{
    char folder[32];

    snprintf(folder, sizeof folder, "/proc/%d", pid);
    return read_stat(folder);
}

uint64_t process_cpu_ns(pid_t pid)
{
    struct timespec used;
    clockid_t clock;

    if (clock_getcpuclockid(pid, &clock) || clock_gettime(clock, &used))
        return 0;
    return SECONDS(used.tv_sec) + (uint64_t)used.tv_nsec;
}

bool process_is_our_child(pid_t pid)
{
    siginfo_t info;
    return pid > 0 && waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

/* ---- Walking ---- */

struct pids {
    pid_t *items;
    size_t count;
};

static void add_pid(struct pids *pids, pid_t pid)
{
    pids->items = alloc_resize(pids->items, (pids->count + 1) * sizeof pid);
    pids->items[pids->count++] = pid;
}

/* Returns the numbers that name entries of `folder`: processes or threads. Takes `folder`. */
static struct pids list_folder(char *folder)
{
    DIR *entries = opendir(folder);
    struct pids pids = {0};

    for (const struct dirent *entry; entries && (entry = readdir(entries));)
        if (*entry->d_name >= '1' && *entry->d_name <= '9')
            add_pid(&pids, (pid_t)strtol(entry->d_name, NULL, 10));
    if (entries)
        closedir(entries);
    free(folder);
    return pids;
}

static struct pids list_children(const char *root, pid_t parent)
{
    /* On a kernel built without the `children` files, every process must be asked its parent. */
    bool must_scan = !*root && access("/proc/thread-self/children", F_OK) != 0;
    struct pids children = {0},
                found = list_folder(must_scan ? alloc_string("/proc")
                                              : alloc_format("%s/proc/%d/task", root, parent));

    for (size_t i = 0; i < found.count; i++) {
        char text[8192], *rest = text;
        char *thread = alloc_format("%s/proc/%d/task/%d", root, parent, found.items[i]);
        if (must_scan && process_read_stat(found.items[i]).parent == parent)
            add_pid(&children, found.items[i]);
        if (!must_scan && kernel_file_read(thread, "children", text, sizeof text))
            for (pid_t pid; (pid = (pid_t)strtol(rest, &rest, 10)) > 0 && *rest == ' ';)
                add_pid(&children, pid); /* A number with no space after it was cut short. */
        free(thread);
    }
    free(found.items);
    return children;
}

void process_tree_walk(const char *root, pid_t head, process_visit *visit, void *context)
{
    struct pids parents = {0};

    add_pid(&parents, head);
    for (size_t next = 0; next < parents.count; next++) {
        struct pids children = list_children(root, parents.items[next]);
        for (size_t i = 0; i < children.count; i++)
            if (visit(children.items[i], parents.items[next], context))
                add_pid(&parents, children.items[i]);
        free(children.items);
    }
    free(parents.items);
}

struct search {
    pid_t head, adopter;
    bool (*test)(pid_t pid);
    bool is_found;
};

static bool search_one(pid_t pid, pid_t parent, void *context)
{
    struct search *search = context;

    if (pid == search->head)
        return true;
    if (search->is_found || (parent == search->adopter && getpgid(pid) != search->head))
        return false;
    search->is_found = search->test(pid);
    return true;
}

bool process_tree_any(pid_t head, bool (*test)(pid_t pid))
{
    struct search search = {head, process_read_stat(head).parent, test};

    process_tree_walk("", search.adopter, search_one, &search);
    return search.is_found;
}

static bool collect(pid_t pid, pid_t parent, void *pids)
{
    (void)parent;
    add_pid(pids, pid);
    return true;
}

/* Returns `head` and its descendants. */
static struct pids list_tree(pid_t head)
{
    struct pids tree = {0};

    add_pid(&tree, head);
    process_tree_walk("", head, collect, &tree);
    return tree;
}

void process_tree_kill(pid_t head)
{
    struct pids tree = list_tree(head); /* First, since each death cuts links to children. */

    for (size_t i = 0; i < tree.count; i++) {
        kill(-tree.items[i], SIGKILL); /* There is such a group only if this process made it. */
        kill(tree.items[i], SIGKILL);
    }
    free(tree.items);
}

/* ---- CPU time ---- */

static bool has_runnable_thread(pid_t pid)
{
    struct pids threads = list_folder(alloc_format("/proc/%d/task", pid));
    bool is_runnable = false;

    for (size_t i = 0; i < threads.count && !is_runnable; i++) {
        char folder[64];
        snprintf(folder, sizeof folder, "/proc/%d/task/%d", pid, threads.items[i]);
        is_runnable = read_stat(folder).state == 'R';
    }
    free(threads.items);
    return is_runnable;
}

struct cpu_use process_tree_cpu(pid_t head)
{
    uint64_t tick_ns = SECONDS(1) / (uint64_t)sysconf(_SC_CLK_TCK);
    struct pids tree = list_tree(head);
    struct cpu_use use = {0};

    for (size_t i = 0; i < tree.count && i < CPU_PROCESSES_MAX; i++) {
        pid_t pid = tree.items[i];
        use.cpu_ns += process_cpu_ns(pid) + process_read_stat(pid).reaped_ticks * tick_ns;
        use.is_runnable |= has_runnable_thread(pid);
    }
    free(tree.items);
    return use;
}
