#include "process/cleanup.h"

#include "base/alloc.h"
#include "base/units.h"
#include "machine/process_tree.h"

#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <uv.h>

enum { OPEN_FOLDERS_MAX = 32 };

struct cleanup_task {
    pid_t child; /* 0 if it has gone, and its folder could not be removed yet. */
    /* Exactly one of `folder`, `deadline_ns` and `descendant` is set. */
    char *folder;
    uint64_t deadline_ns;
    pid_t descendant;
    uint64_t start_ticks; /* Tells the descendant from a later process with the same pid. */
};

static int unlock_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)walk;
    if (kind == FTW_D || kind == FTW_DNR)
        chmod(path, S_IRWXU);
    return 0;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    remove(path);
    return 0;
}

/* Removes a folder, following no link and entering no other mount. Returns whether it is gone. */
static bool remove_tree(const char *folder)
{
    struct stat status;

    nftw(folder, unlock_entry, OPEN_FOLDERS_MAX, FTW_PHYS | FTW_MOUNT);
    nftw(folder, remove_entry, OPEN_FOLDERS_MAX, FTW_PHYS | FTW_MOUNT | FTW_DEPTH);
    return lstat(folder, &status) && errno == ENOENT;
}

static void add(struct cleanup *cleanup, struct cleanup_task task)
{
    cleanup->tasks = alloc_resize(cleanup->tasks, (cleanup->count + 1) * sizeof task);
    cleanup->tasks[cleanup->count++] = task;
}

void cleanup_add_folder(struct cleanup *cleanup, pid_t child, const char *folder)
{
    add(cleanup, (struct cleanup_task){child, .folder = alloc_string(folder)});
}

void cleanup_add_descendant(struct cleanup *cleanup, pid_t child, pid_t descendant,
                            uint64_t start_ticks)
{
    add(cleanup,
        (struct cleanup_task){child, .descendant = descendant, .start_ticks = start_ticks});
}

void cleanup_allow_grace(struct cleanup *cleanup, pid_t child)
{
    add(cleanup,
        (struct cleanup_task){child, .deadline_ns = uv_hrtime() + SECONDS(CLEANUP_GRACE_S)});
}

bool cleanup_is_in_grace(const struct cleanup *cleanup, pid_t child)
{
    for (size_t i = 0; i < cleanup->count; i++)
        if (cleanup->tasks[i].child == child && cleanup->tasks[i].deadline_ns)
            return true;
    return false;
}

int cleanup_kill_overdue(struct cleanup *cleanup)
{
    uint64_t now_ns = uv_hrtime(), next_ns = NEVER;

    for (size_t i = 0; i < cleanup->count; i++) {
        const struct cleanup_task *task = &cleanup->tasks[i];
        if (task->deadline_ns > now_ns)
            next_ns = units_min(next_ns, task->deadline_ns);
        else if (task->deadline_ns)
            process_tree_kill(task->child);
    }
    return next_ns == NEVER ? -1 : (int)units_ms_until(next_ns, now_ns);
}

static bool is_in_use(const struct cleanup *cleanup, const char *folder)
{
    for (size_t i = 0; i < cleanup->count; i++) {
        const struct cleanup_task *task = &cleanup->tasks[i];
        if (task->child && task->folder && !strcmp(task->folder, folder))
            return true;
    }
    return false;
}

void cleanup_on_exit(struct cleanup *cleanup, pid_t child)
{
    for (size_t i = cleanup->count; i--;) {
        struct cleanup_task *task = &cleanup->tasks[i];
        /* A folder that a descendant was still writing to is tried again at every later exit. */
        if (task->child && task->child != child)
            continue;
        task->child = 0;
        if (process_is_our_child(task->descendant) &&
            process_read_stat(task->descendant).start_ticks == task->start_ticks)
            process_tree_kill(task->descendant);
        if (!task->folder || is_in_use(cleanup, task->folder) || remove_tree(task->folder)) {
            free(task->folder);
            *task = cleanup->tasks[--cleanup->count];
        }
    }
}

void cleanup_fini(struct cleanup *cleanup)
{
    for (size_t i = 0; i < cleanup->count; i++) {
        if (cleanup->tasks[i].folder)
            remove_tree(cleanup->tasks[i].folder);
        free(cleanup->tasks[i].folder);
    }
    free(cleanup->tasks);
}
