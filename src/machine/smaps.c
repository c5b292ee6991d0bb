#include "machine/smaps.h"

#include "base/alloc.h"
#include "base/units.h"
#include "machine/process_tree.h"

#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The shared bytes of one process's mapping of a file. */
struct smaps_span {
    uint64_t device, inode, offset; /* The inode is 0 if there is no file. */
    uint64_t bytes;
};

struct mapping {
    enum smaps_kind kind;
    struct smaps_span span;
    uint64_t rss_bytes, pss_bytes, dirty_bytes, anonymous_bytes;
};

/* ---- Reading ---- */

static bool starts_with(const char *text, const char *prefix)
{
    return !strncmp(text, prefix, strlen(prefix));
}

static enum smaps_kind classify(const char *path, const char *program)
{
    /* Shared or pinned memory counts as heap: it has a path in smaps, but no real file. */
    // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): `path` is within a terminated line.
    if (*path != '/' || starts_with(path, "/memfd:") || starts_with(path, "/SYSV") ||
        (starts_with(path, "/dev/") && !starts_with(path, "/dev/shm/")))
        return SMAPS_HEAP;
    /* A version may follow ".so", or " (deleted)". */
    if (!strcmp(path, program) || !fnmatch("*.so?([. ]*)", strrchr(path, '/'), FNM_EXTMATCH) ||
        strstr(path, "/lib/locale/") || strstr(path, "/gconv/"))
        return SMAPS_LIBRARIES;
    return SMAPS_WEIGHTS;
}

/* `line` is "addresses permissions offset major:minor inode name". */
static struct mapping read_heading(char *line, const char *program)
{
    struct mapping mapping = {0};
    char *rest;
    int skipped = 0;

    sscanf(line, "%*s %*s %n", &skipped);
    mapping.span.offset = strtoull(line + skipped, &rest, 16);
    mapping.span.device = strtoull(rest, &rest, 16) << 32;
    mapping.span.device |= strtoull(rest + (*rest == ':'), &rest, 16);
    mapping.span.inode = strtoull(rest, &rest, 10);
    mapping.kind = classify(rest + strspn(rest, " "), program);
    return mapping;
}

static void read_figure(const char *line, const char *key, uint64_t *bytes)
{
    if (starts_with(line, key))
        *bytes = KIB(strtoull(line + strlen(key), NULL, 10));
}

static void add_mapping(struct smaps *smaps, struct smaps_process *process, struct mapping mapping)
{
    /* Own pages are dirty and anonymous, since a new download's pages are dirty until flushed. */
    uint64_t own_bytes =
        units_min(units_min(mapping.dirty_bytes, mapping.anonymous_bytes), mapping.pss_bytes);

    mapping.span.bytes = mapping.pss_bytes - own_bytes;
    process->own_bytes[mapping.kind] += own_bytes;
    process->shared_bytes[mapping.kind] += mapping.span.bytes;
    process->rss_bytes += mapping.rss_bytes;
    process->anonymous_bytes += mapping.anonymous_bytes;

    smaps->has_true_pss |= mapping.pss_bytes != mapping.rss_bytes;
    if (!smaps->has_true_pss && mapping.span.inode && mapping.span.bytes)
        buffer_add(&smaps->spans, BYTES_OF(mapping.span));
}

static int read_mappings(struct smaps *smaps, struct smaps_process *process, const char *path,
                         const char *program)
{
    FILE *file = fopen(path, "re");
    struct mapping mapping = {0};
    char *line = NULL;

    if (!file)
        return -errno;
    for (size_t capacity = 0; getline(&line, &capacity, file) > 0;) {
        *strchrnul(line, '\n') = '\0';
        if (*line >= 'A' && *line <= 'Z') { /* A figure: headings start with lower-case hex. */
            read_figure(line, "Rss:", &mapping.rss_bytes);
            read_figure(line, "Pss:", &mapping.pss_bytes);
            read_figure(line, "Private_Dirty:", &mapping.dirty_bytes);
            read_figure(line, "Anonymous:", &mapping.anonymous_bytes);
        } else {
            add_mapping(smaps, process, mapping);
            mapping = read_heading(line, program);
        }
    }
    add_mapping(smaps, process, mapping);
    free(line);
    fclose(file);
    return process->rss_bytes ? 0 : -ESRCH; /* A zombie has no mappings. */
}

int smaps_add(struct smaps *smaps, const char *root, pid_t pid, pid_t parent)
{
    struct smaps_process process = {.pid = pid, .parent = parent};
    char path[PATH_MAX], program[PATH_MAX];

    snprintf(path, sizeof path, "%s/proc/%d/exe", root, pid);
    ssize_t size = readlink(path, program, sizeof program - 1);
    program[size < 0 ? 0 : size] = '\0';
    if (!smaps->first_program)
        smaps->first_program = alloc_string(program);
    process.is_same_program = !strcmp(program, smaps->first_program);

    snprintf(path, sizeof path, "%s/proc/%d/smaps", root, pid);
    int error = read_mappings(smaps, &process, path, program);
    process.is_unreadable = error == -EACCES || error == -EPERM;
    if (!error || process.is_unreadable) {
        smaps->processes = alloc_resize(smaps->processes, (smaps->count + 1) * sizeof process);
        smaps->processes[smaps->count++] = process;
    }
    return error == -ENOENT ? -ESRCH : error;
}

static bool add_descendant(pid_t pid, pid_t parent, void *smaps)
{
    smaps_add(smaps, "", pid, parent);
    return smaps_find(smaps, pid);
}

int smaps_add_tree(struct smaps *smaps, pid_t head)
{
    int error = smaps_add(smaps, "", head, head);

    if (!error)
        process_tree_walk("", head, add_descendant, smaps);
    return error;
}

struct smaps_process *smaps_find(const struct smaps *smaps, pid_t pid)
{
    for (size_t i = 0; i < smaps->count; i++)
        if (smaps->processes[i].pid == pid)
            return &smaps->processes[i];
    return NULL;
}

void smaps_fini(struct smaps *smaps)
{
    free(smaps->processes);
    buffer_fini(&smaps->spans);
    free(smaps->first_program);
}

/* ---- gVisor ---- */

static int by_location(const void *this, const void *that)
{
    return memcmp(this, that, offsetof(struct smaps_span, bytes));
}

/* Returns what to multiply each process's shared bytes by, so that the sum has each page once. */
static double find_file_factor(struct smaps_span *spans, size_t count)
{
    uint64_t all = 0, once = 0, most = 0;

    if (!count)
        return 1;
    qsort(spans, count, sizeof *spans, by_location);
    for (size_t i = 0; i < count; i++) {
        if (i && by_location(&spans[i - 1], &spans[i]))
            most = 0;
        once += units_less(spans[i].bytes, most);
        most = units_max(most, spans[i].bytes);
        all += spans[i].bytes;
    }
    return (double)once / (double)all;
}

void smaps_count_shared_once(struct smaps *smaps)
{
    if (smaps->has_true_pss || !smaps->count)
        return;
    double factor = find_file_factor((struct smaps_span *)smaps->spans.memory,
                                     buffer_size(&smaps->spans) / sizeof(struct smaps_span));
    /* Write to a copy: each fork subtracts the uncorrected figures of the process it came from. */
    struct smaps_process *corrected = alloc_zeroed(smaps->count, sizeof *corrected);

    for (size_t i = 0; i < smaps->count; i++) {
        struct smaps_process process = smaps->processes[i];
        const struct smaps_process *source = smaps_find(smaps, process.source);
        for (size_t kind = 0; kind < SMAPS_KINDS; kind++) {
            process.shared_bytes[kind] = (uint64_t)((double)process.shared_bytes[kind] * factor);
            process.own_bytes[kind] =
                units_less(process.own_bytes[kind], source ? source->own_bytes[kind] : 0);
        }
        process.anonymous_bytes = process.rss_bytes; /* To agree with gVisor's statm. */
        corrected[i] = process;
    }
    free(smaps->processes);
    smaps->processes = corrected;
}
