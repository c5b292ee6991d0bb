#include "machine/family.h"

#include "base/alloc.h"
#include "base/units.h"
#include "machine/kernel_file.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct kin {
    pid_t pid, parent, group;
};

struct mapping {
    enum family_kind kind;
    uint64_t rss, pss, private_dirty, anonymous;
};

static bool starts_with(const char *text, const char *prefix)
{
    return !strncmp(text, prefix, strlen(prefix));
}

static FILE *open_in_proc(pid_t pid, const char *name)
{
    char path[64];

    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return fopen(path, "re");
}

/* ---- Who is whose ---- */

static bool read_kin(struct kin *kin)
{
    char folder[32], text[256];

    snprintf(folder, sizeof folder, "/proc/%d", kin->pid);
    if (!kernel_file_read(folder, "stat", text, sizeof text))
        return false;

    /* "pid (name) state parent group", where the name may hold anything. */
    char *rest = strrchr(text, ')');
    if (!rest || strlen(rest) < sizeof ") S ")
        return false;
    kin->parent = (pid_t)strtol(rest + strlen(") S "), &rest, 10);
    kin->group = (pid_t)strtol(rest, NULL, 10);
    return true;
}

static size_t list_processes(struct kin **all)
{
    DIR *proc = opendir("/proc");
    size_t count = 0;

    for (const struct dirent *entry; proc && (entry = readdir(proc));) {
        struct kin kin = {.pid = (pid_t)strtol(entry->d_name, NULL, 10)};
        if (kin.pid > 0 && read_kin(&kin)) {
            *all = alloc_resize(*all, (count + 1) * sizeof **all);
            (*all)[count++] = kin;
        }
    }
    if (proc)
        closedir(proc);
    return count;
}

/* ---- What each has ---- */

/* Spelled as in smaps; empty if it is not known. */
static void read_program(pid_t pid, char program[static PATH_MAX])
{
    char path[64];

    snprintf(path, sizeof path, "/proc/%d/exe", pid);
    ssize_t size = readlink(path, program, PATH_MAX - 1);
    program[size < 0 ? 0 : size] = '\0';
}

static bool is_shared_object(const char *name)
{
    /* A version may follow, or " (deleted)". */
    for (; (name = strstr(name, ".so")); name++)
        if (name[3] == '\0' || name[3] == '.' || name[3] == ' ')
            return true;
    return false;
}

/* `line` is "addresses permissions offset device inode name", and only a file's name has a slash
 * at its start. */
static enum family_kind classify(const char *line, const char *program)
{
    const char *path = strpbrk(line, "/[");

    /* Memory that is shared or pinned goes by a file's name, although there is no such file. */
    if (!path || *path == '[' || starts_with(path, "/memfd:") || starts_with(path, "/SYSV") ||
        (starts_with(path, "/dev/") && !starts_with(path, "/dev/shm/")))
        return FAMILY_HEAP;
    if (!strcmp(path, program) || is_shared_object(strrchr(path, '/')) ||
        strstr(path, "/lib/locale/") || strstr(path, "/gconv/"))
        return FAMILY_LIBRARIES;
    return FAMILY_WEIGHTS;
}

static void note_figure(struct mapping *mapping, const char *line)
{
    const struct {
        const char *key;
        uint64_t *bytes;
    } figures[] = {{"Rss:", &mapping->rss},
                   {"Pss:", &mapping->pss},
                   {"Private_Dirty:", &mapping->private_dirty},
                   {"Anonymous:", &mapping->anonymous}};

    for (size_t i = 0; i < COUNT_OF(figures); i++)
        if (starts_with(line, figures[i].key))
            *figures[i].bytes = KIB(strtoull(line + strlen(figures[i].key), NULL, 10));
}

static void add_mapping(struct family_member *member, const struct mapping *mapping)
{
    /* A file's pages are dirty too from its download until they reach the disk. */
    uint64_t own = units_min(units_min(mapping->private_dirty, mapping->anonymous), mapping->pss);

    member->own_bytes[mapping->kind] += own;
    member->shared_bytes[mapping->kind] += mapping->pss - own;
    member->rss_bytes += mapping->rss;
}

static int weigh(struct family_member *member, const char *program)
{
    FILE *file = open_in_proc(member->pid, "smaps");
    struct mapping mapping = {0};
    char *line = NULL;
    size_t capacity = 0;

    if (!file)
        return -errno;
    while (getline(&line, &capacity, file) > 0) {
        *strchrnul(line, '\n') = '\0';
        /* Figures have capitals, and addresses have none. */
        if (*line >= 'A' && *line <= 'Z') {
            note_figure(&mapping, line);
        } else {
            add_mapping(member, &mapping);
            mapping = (struct mapping){.kind = classify(line, program)};
        }
    }
    add_mapping(member, &mapping);
    free(line);
    fclose(file);
    return member->rss_bytes ? 0 : -ESRCH; /* A zombie has no mappings. */
}

static int admit(struct family *family, struct kin kin, size_t parent, const char *head_program)
{
    struct family_member member = {.pid = kin.pid, .group = kin.group, .parent = parent};
    char program[PATH_MAX];

    read_program(kin.pid, program);
    member.is_same_program = !strcmp(program, head_program);
    int error = weigh(&member, program);
    member.is_unreadable = error == -EACCES || error == -EPERM;
    if (!error || member.is_unreadable) {
        family->members = alloc_resize(family->members, (family->count + 1) * sizeof member);
        family->members[family->count++] = member;
    }
    return error;
}

int family_init(struct family *family, pid_t head)
{
    struct kin first = {.pid = head}, *all = NULL;
    char program[PATH_MAX];

    *family = (struct family){0};
    read_program(head, program);
    int error = read_kin(&first) ? admit(family, first, 0, program) : -ESRCH;
    if (error) {
        family_fini(family);
        return error;
    }

    size_t count = list_processes(&all);
    for (size_t parent = 0; parent < family->count; parent++) {
        for (size_t i = 0; i < count; i++) {
            if (all[i].parent == family->members[parent].pid && all[i].pid != head)
                admit(family, all[i], parent, program);
        }
    }
    free(all);
    return 0;
}

void family_fini(struct family *family)
{
    free(family->members);
    *family = (struct family){0};
}
