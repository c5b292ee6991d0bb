#include "process/cleanup.h"

#include "base/alloc.h"
#include "base/units.h"

#include <errno.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <uv.h>

enum { OPEN_FOLDERS_MAX = 32 };

struct ward {
    pid_t child;          /* 0 if it has gone, and its folder could not be removed yet. */
    char *folder;         /* NULL for one that is dismissed, */
    uint64_t deadline_ns; /* which has this instead. */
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

/* Follows no link and enters no other file system. Returns whether the folder is gone. */
static bool remove_tree(const char *folder)
{
    struct stat status;

    nftw(folder, unlock_entry, OPEN_FOLDERS_MAX, FTW_PHYS | FTW_MOUNT);
    nftw(folder, remove_entry, OPEN_FOLDERS_MAX, FTW_PHYS | FTW_MOUNT | FTW_DEPTH);
    return lstat(folder, &status) && errno == ENOENT;
}

static void add(struct wards *wards, struct ward ward)
{
    wards->all = alloc_resize(wards->all, (wards->count + 1) * sizeof ward);
    wards->all[wards->count++] = ward;
}

void wards_hold_folder(struct wards *wards, pid_t child, const char *folder)
{
    add(wards, (struct ward){.child = child, .folder = alloc_string(folder)});
}

void wards_dismiss(struct wards *wards, pid_t child)
{
    uint64_t deadline_ns = uv_hrtime() + SECONDS(CLEANUP_GRACE_S);
    add(wards, (struct ward){.child = child, .deadline_ns = deadline_ns});
}

bool wards_is_dismissed(const struct wards *wards, pid_t child)
{
    for (size_t i = 0; i < wards->count; i++)
        if (wards->all[i].child == child && !wards->all[i].folder)
            return true;
    return false;
}

int wards_kill_overdue(struct wards *wards)
{
    uint64_t now_ns = uv_hrtime(), next_ns = NEVER;

    for (size_t i = 0; i < wards->count; i++) {
        const struct ward *ward = &wards->all[i];
        if (!ward->folder && ward->deadline_ns <= now_ns)
            kill(ward->child, SIGKILL);
        else if (!ward->folder)
            next_ns = units_min(next_ns, ward->deadline_ns);
    }
    return next_ns == NEVER ? -1 : (int)units_ms_until(next_ns, now_ns);
}

static bool is_held(const struct wards *wards, const char *folder)
{
    for (size_t i = 0; i < wards->count; i++)
        if (wards->all[i].child && wards->all[i].folder && !strcmp(wards->all[i].folder, folder))
            return true;
    return false;
}

void wards_note_exit(struct wards *wards, pid_t child)
{
    for (size_t i = wards->count; i--;) {
        struct ward *ward = &wards->all[i];
        /* A process of the child's may have been writing there. That one's exit is another try. */
        if (ward->child && ward->child != child)
            continue;
        ward->child = 0;
        if (!ward->folder || is_held(wards, ward->folder) || remove_tree(ward->folder)) {
            free(ward->folder);
            *ward = wards->all[--wards->count];
        }
    }
}

void wards_fini(struct wards *wards)
{
    for (size_t i = 0; i < wards->count; i++) {
        if (wards->all[i].folder)
            remove_tree(wards->all[i].folder);
        free(wards->all[i].folder);
    }
    free(wards->all);
}
