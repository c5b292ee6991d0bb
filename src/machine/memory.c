#include "machine/memory.h"

#include "base/alloc.h"
#include "base/units.h"
#include "machine/cgroup.h"
#include "machine/children.h"
#include "machine/kernel_file.h"
#include "machine/overlap.h"
#include "machine/unlinked.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { TEXT_BYTES = 8192 };

/* What differs between the versions of cgroups. */
static const struct dialect {
    const char *limits[2], *usage;
    const char *reclaimable[3]; /* Keys of memory.stat that include the groups below. */
} dialects[] = {
    /* Above memory.high a group is not killed, but it all but stops. */
    {{"memory.max", "memory.high"},
     "memory.current",
     {"active_file", "inactive_file", "slab_reclaimable"}},
    {{"memory.limit_in_bytes"},
     "memory.usage_in_bytes",
     {"total_active_file", "total_inactive_file"}},
};

/* What is free or can be reclaimed, at one moment. Each is UNBOUNDED if nothing says. */
struct vacancy {
    int64_t machine_bytes;
    int64_t cgroup_bytes; /* The least of any group, and negative for one above its limit. */
    int64_t limit_bytes;  /* The least limit of any group. */
};
#define UNBOUNDED (INT64_MAX / 2)

/* The state of one survey. */
struct measuring {
    struct memory_scan *survey;
    const char *root;
    struct overlap overlap;
    struct unlinked unlinked;
};

/* The number on the line that begins with `key` and a blank, or `fallback`. */
static uint64_t find_number(const char *text, const char *key, uint64_t fallback)
{
    size_t length = strlen(key);

    for (const char *at = text; (at = strstr(at, key)); at += length)
        if ((at == text || at[-1] == '\n') && (at[length] == ' ' || at[length] == '\t'))
            return strtoull(at + length, NULL, 10);
    return fallback;
}

/* False for "max" too. */
static bool read_number(const char *folder, const char *name, uint64_t *number)
{
    char text[32], *end;

    if (!name || !kernel_file_read(folder, name, text, sizeof text))
        return false;
    *number = strtoull(text, &end, 10);
    return end != text;
}

uint64_t memory_anonymous_bytes(pid_t pid)
{
    char text[256], *rest = text, *folder = alloc_format("/proc/%d", pid);
    uint64_t pages[3] = {0}; /* Mapped; resident; resident from files or shared memory. */

    if (kernel_file_read(folder, "statm", text, sizeof text))
        for (size_t i = 0; i < COUNT_OF(pages); i++)
            pages[i] = strtoull(rest, &rest, 10);
    free(folder);
    return (pages[1] - units_min(pages[1], pages[2])) * (uint64_t)sysconf(_SC_PAGESIZE);
}

struct memory_machine memory_read_machine(void)
{
    char text[TEXT_BYTES];

    if (!kernel_file_read("/proc", "meminfo", text, sizeof text))
        return (struct memory_machine){0};
    return (struct memory_machine){KIB(find_number(text, "MemTotal:", 0)),
                                   KIB(find_number(text, "MemAvailable:", 0))};
}

uint64_t memory_below_peak_bytes(pid_t pid)
{
    char text[TEXT_BYTES], *folder = alloc_format("/proc/%d", pid);
    bool is_read = kernel_file_read(folder, "status", text, sizeof text);

    free(folder);
    if (!is_read)
        return 0;
    return KIB(units_less(find_number(text, "VmHWM:", 0), find_number(text, "VmRSS:", 0)));
}

/* It shows no memory from the moment that it begins to exit, and has given all back only when its
 * last thread is a zombie. For a large process that takes seconds. */
static bool is_exiting(const char *status)
{
    return !strstr(status, "\nVmRSS:") &&
           (!strstr(status, "\nState:\tZ") || find_number(status, "Threads:", 1) > 1);
}

struct summing {
    struct memory_use *use;
    struct overlap *overlap;
};

static void add_mapping(const struct smaps_mapping *mapping, void *context)
{
    struct summing *summing = context;

    summing->use->resident_bytes += mapping->rss_bytes;
    summing->use->pss_bytes += mapping->pss_bytes;
    summing->use->anonymous_bytes += mapping->anonymous_bytes;
    summing->use->private_bytes += mapping->own_bytes;
    overlap_add(summing->overlap, mapping);
}

/* Returns how much of its PSS cannot be reclaimed. */
static uint64_t measure_mapped(struct memory_use *use, const char *folder, struct overlap *overlap)
{
    char text[TEXT_BYTES];

    *use = (struct memory_use){use->pid, use->source};
    if (!kernel_file_read(folder, "smaps_rollup", text, sizeof text)) {
        smaps_each(folder, add_mapping,
                   &(struct summing){use, overlap}); /* gVisor, or old Linux. */
        return use->private_bytes;
    }

    use->pss_bytes = KIB(find_number(text, "Pss:", 0));
    use->shmem_bytes = KIB(find_number(text, "Pss_Shmem:", 0));
    use->resident_bytes = KIB(find_number(text, "Rss:", 0));
    use->anonymous_bytes = KIB(find_number(text, "Anonymous:", 0));
    /* The pages of weights that were just downloaded are dirty too, but any copy would share them.
     */
    use->private_bytes =
        units_min(KIB(find_number(text, "Private_Dirty:", 0)), use->anonymous_bytes);
    overlap->is_told |= use->pss_bytes != use->resident_bytes;

    /* Before Linux 5.3, PSS is not broken down. */
    return KIB(find_number(text, "Pss_Anon:", use->private_bytes / KIB(1))) + use->shmem_bytes;
}

/* Likewise, with its files. */
static uint64_t measure(struct memory_use *use, struct measuring *measuring)
{
    char status[TEXT_BYTES], *folder = alloc_format("%s/proc/%d", measuring->root, use->pid);
    uint64_t kept_bytes = measure_mapped(use, folder, &measuring->overlap), file_bytes = 0;

    if (kernel_file_read(folder, "status", status, sizeof status)) {
        measuring->survey->saw_exit |= is_exiting(status);
        /* gVisor does not say what is mapped. */
        uint64_t mapped_kib = find_number(status, "RssShmem:", UINT64_MAX);
        if (use->pid != getpid() && mapped_kib != UINT64_MAX)
            file_bytes = units_less(unlinked_add(&measuring->unlinked, folder), KIB(mapped_kib));
    }
    free(folder);
    use->pss_bytes += file_bytes;
    use->shmem_bytes += file_bytes;
    return kept_bytes + file_bytes;
}

static bool is_listed(const struct memory_scan *survey, pid_t pid)
{
    for (size_t i = 0; i < survey->count; i++)
        if (survey->uses[i].pid == pid)
            return true;
    return false;
}

/* Returns how much of what it adds cannot be reclaimed. */
static uint64_t add_descendants(struct memory_use *use, pid_t parent, struct measuring *measuring)
{
    pid_t *children;
    size_t count = children_list(measuring->root, parent, &children);
    uint64_t kept_bytes = 0;

    for (size_t i = 0; i < count; i++) {
        struct memory_use child = {children[i]};
        if (is_listed(measuring->survey, child.pid))
            continue;
        /* What it shares is mostly its parent's, which another copy would pay for again. */
        uint64_t own_bytes = measure(&child, measuring);
        use->pss_bytes += child.pss_bytes;
        use->descendants_bytes += child.pss_bytes;
        use->private_bytes += own_bytes;
        kept_bytes += own_bytes + add_descendants(use, child.pid, measuring);
    }
    free(children);
    return kept_bytes;
}

/* `written` has each process's private bytes without its descendants'. Returns how many of those
 * were counted twice. Quadratic. */
static uint64_t count_shared_once(struct memory_scan *survey, const uint64_t *written,
                                  struct overlap *overlap)
{
    double factor = overlap_file_factor(overlap);
    uint64_t all_inherited = 0;

    for (size_t i = 0; i < survey->count; i++) {
        struct memory_use *use = &survey->uses[i];
        uint64_t file_bytes = units_less(use->pss_bytes, use->private_bytes), inherited = 0;

        for (size_t j = 0; j < survey->count; j++)
            if (survey->uses[j].pid == use->source)
                inherited = units_min(written[i], written[j]);
        use->private_bytes -= inherited;
        use->pss_bytes = use->private_bytes + (uint64_t)((double)file_bytes * factor);
        use->anonymous_bytes = use->resident_bytes;
        all_inherited += inherited;
    }
    return all_inherited;
}

/* Together the processes hold at least the anonymous memory of the largest. */
static uint64_t find_unlisted(const struct memory_scan *survey)
{
    uint64_t most_bytes = 0, listed_bytes = 0;

    for (size_t i = 0; i < survey->count; i++) {
        most_bytes = units_max(most_bytes, survey->uses[i].anonymous_bytes);
        listed_bytes += survey->uses[i].pss_bytes;
    }
    return units_less(most_bytes, listed_bytes);
}

/* Returns how much of their PSS cannot be reclaimed. */
static uint64_t measure_all(struct memory_scan *survey, const char *root)
{
    uint64_t *written = alloc_zeroed(survey->count + 1, sizeof *written), kept_bytes = 0;
    struct measuring measuring = {survey, root};

    if (survey->spilled_bytes) /* A replica may have been passed one of those files. */
        unlinked_add(&measuring.unlinked, "/proc/self");
    for (size_t i = 0; i < survey->count; i++) {
        struct memory_use *use = &survey->uses[i];
        kept_bytes += measure(use, &measuring);
        written[i] = use->private_bytes;
        kept_bytes += add_descendants(use, use->pid, &measuring);
    }
    if (!measuring.overlap.is_told)
        kept_bytes = units_less(kept_bytes, count_shared_once(survey, written, &measuring.overlap));
    overlap_fini(&measuring.overlap);
    unlinked_fini(&measuring.unlinked);
    free(written);
    return kept_bytes;
}

static int64_t lesser(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static void lower_to_limit(const char *folder, void *context)
{
    struct vacancy *vacancy = context;

    for (const struct dialect *dialect = dialects; dialect < dialects + COUNT_OF(dialects);
         dialect++) {
        uint64_t limit = UINT64_MAX, used = 0, number;
        char stat[TEXT_BYTES];

        for (size_t i = 0; i < COUNT_OF(dialect->limits); i++)
            if (read_number(folder, dialect->limits[i], &number))
                limit = units_min(limit, number);
        if (limit >= UNBOUNDED) /* Version 1 spells "none" as nearly INT64_MAX. */
            continue;

        read_number(folder, dialect->usage, &used);
        if (kernel_file_read(folder, "memory.stat", stat, sizeof stat))
            for (size_t i = 0; i < COUNT_OF(dialect->reclaimable) && dialect->reclaimable[i]; i++)
                used = units_less(used, find_number(stat, dialect->reclaimable[i], 0));
        vacancy->limit_bytes = lesser(vacancy->limit_bytes, (int64_t)limit);
        vacancy->cgroup_bytes = lesser(vacancy->cgroup_bytes, (int64_t)limit - (int64_t)used);
    }
}

static struct vacancy read_vacancy(const char *root)
{
    struct vacancy vacancy = {UNBOUNDED, UNBOUNDED, UNBOUNDED};
    char text[TEXT_BYTES];

    if (kernel_file_read(root, "proc/meminfo", text, sizeof text))
        vacancy.machine_bytes = (int64_t)KIB(find_number(text, "MemAvailable:", UNBOUNDED >> 10));
    cgroup_each(root, "memory", lower_to_limit, &vacancy);
    return vacancy;
}

/* `ours_bytes` leaves out pages of files, which are counted as reclaimable already. */
static uint64_t find_budget(struct vacancy vacancy, uint64_t ours_bytes)
{
    int64_t free_bytes = lesser(vacancy.machine_bytes, vacancy.cgroup_bytes);
    int64_t bytes = lesser(free_bytes + (int64_t)ours_bytes, vacancy.limit_bytes);

    return bytes < 0 ? 0 : (uint64_t)bytes;
}

static uint64_t thread_cpu_ns(void)
{
    struct timespec used = {0};

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return SECONDS(used.tv_sec) + (uint64_t)used.tv_nsec;
}

void memory_scan_run(struct memory_scan *survey, const char *root)
{
    uint64_t began_ns = thread_cpu_ns(), pss_bytes = 0;
    unsigned shortages = kernel_file_shortages();
    struct vacancy before = read_vacancy(root);

    survey->saw_exit = false;
    uint64_t ours_bytes = measure_all(survey, root);
    struct vacancy after = read_vacancy(root);

    for (size_t i = 0; i < survey->count; i++)
        pss_bytes += survey->uses[i].pss_bytes;
    survey->droppable_bytes = units_less(pss_bytes, ours_bytes);
    survey->unlisted_bytes = find_unlisted(survey);
    ours_bytes += survey->unlisted_bytes + survey->spilled_bytes;

    uint64_t first_bytes = find_budget(before, ours_bytes);
    uint64_t last_bytes = find_budget(after, ours_bytes);
    survey->least_budget_bytes = units_min(first_bytes, last_bytes);
    survey->most_budget_bytes = units_max(first_bytes, last_bytes);
    survey->is_cgroup_bound = last_bytes < (uint64_t)after.machine_bytes + ours_bytes;
    survey->is_incomplete = kernel_file_shortages() != shortages;
    survey->cpu_ns = thread_cpu_ns() - began_ns;
}

static void on_work(uv_work_t *work)
{
    memory_scan_run(work->data, "");
}

static void on_worked(uv_work_t *work, int status)
{
    struct memory_scan *survey = work->data;

    (void)status; /* It is never cancelled. */
    survey->done(survey);
}

void memory_scan_start(struct memory_scan *survey, uv_loop_t *loop)
{
    survey->work.data = survey;
    uv_queue_work(loop, &survey->work, on_work, on_worked);
}
