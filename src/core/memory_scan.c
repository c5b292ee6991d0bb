#include "core/memory_scan.h"

#include "base/alloc.h"
#include "core/replica_memory.h"

#include <stdlib.h>
#include <unistd.h>

#define INTERVAL_MIN_NS SECONDS(1)
enum { INTERVAL_IN_SURVEYS = 100 };

static int by_pid(const void *this, const void *that)
{
    return ((const struct memory_use *)this)->pid - ((const struct memory_use *)that)->pid;
}

static struct memory_use *find_use(const struct memory_scanner *survey, pid_t pid)
{
    struct memory_use wanted = {.pid = pid};
    return bsearch(&wanted, survey->memory.uses, survey->memory.count, sizeof wanted, by_pid);
}

/* NULL if it was not measured, or is about to go. */
static struct memory_use *find_staying(const struct memory_scanner *survey,
                                       const struct process *process)
{
    return process->is_killed || process->is_gone ? NULL : find_use(survey, process->pid);
}

/* Returns the replica's part of the total. */
static uint64_t note_replica(const struct memory_scanner *survey, struct replica *replica)
{
    struct memory_use *use = replica->process ? find_staying(survey, replica->process) : NULL;

    if (!use)
        return 0;
    /* In other states it holds things that it will soon let go of, or its GPU's memory. */
    if (replica_is_awake(replica) && replica->since_ns <= survey->started_ns && use->pss_bytes)
        replica_memory_on_scan(replica, use);
    use->private_bytes = 0; /* For memory_scanner_private_bytes(). */
    return use->pss_bytes;
}

/* All that is in use, but for processes that have gone since they were measured. */
static uint64_t count_all(struct memory_scanner *survey)
{
    const struct processes *processes = &survey->deployments->loader->processes;
    const struct memory_use *core = find_use(survey, getpid());
    const struct memory_use *keeper = find_use(survey, processes->supervisor.pid);

    /* A process with no pid yet is measured as the keeper's child, and the plan has counted it. */
    bool has_new = survey->had_nameless;
    LIST_EACH (process, &processes->all, struct process, link)
        has_new |= !process->is_gone && !find_use(survey, process->pid);
    survey->orphans_bytes = has_new ? units_min(survey->orphans_bytes, keeper->descendants_bytes)
                                    : keeper->descendants_bytes;
    survey->core_bytes = core->anonymous_bytes;
    uint64_t bytes = survey->memory.unlisted_bytes + core->pss_bytes + survey->orphans_bytes +
                     units_less(keeper->pss_bytes, keeper->descendants_bytes);

    LIST_EACH (process, &processes->all, struct process, link) {
        const struct memory_use *use = find_staying(survey, process);
        bytes += use ? use->pss_bytes : 0;
    }
    return bytes;
}

static void note_budget(struct memory_scanner *survey)
{
    const struct memory_scan *memory = &survey->memory;
    struct loader *loader = survey->deployments->loader;
    struct budget_reading reading = {memory->least_budget_bytes, memory->most_budget_bytes,
                                     memory->saw_exit};

    survey->budget_source = memory->is_cgroup_bound ? "cgroup" : "machine";
    if (loader->spec.memory_bytes)
        return;
    survey->is_wanted |= budget_record(&survey->budget, reading, survey->started_ns);
    survey->droppable_bytes = memory->droppable_bytes;
    loader->plan.host_budget_bytes = survey->budget.bytes;
}

static void on_done(struct memory_scan *memory)
{
    struct memory_scanner *survey = CONTAINER_OF(memory, struct memory_scanner, memory);
    struct deployments *deployments = survey->deployments;

    survey->is_wanted |= memory->is_incomplete;
    if (deployments && !memory->is_incomplete) {
        survey->others_bytes = count_all(survey);
        LIST_EACH (deployment, &deployments->all, struct deployment, link)
            LIST_EACH (replica, &deployment->replicas, struct replica, link)
                survey->others_bytes -= note_replica(survey, replica);
        note_budget(survey);
        survey->complete_ns = survey->started_ns;
        free(survey->last_uses);
        survey->last_uses = memory->uses;
        survey->last_count = memory->count;
        deployments_replan(deployments);
    } else {
        free(memory->uses);
    }

    bool is_wanted = survey->is_wanted;
    survey->is_running = survey->is_wanted = false;
    if (survey->is_urgent)
        memory_scan_now(survey);
    else if (is_wanted)
        memory_scan_soon(survey);
}

static void add_pid(struct memory_scan *memory, pid_t pid, pid_t source)
{
    memory->uses = alloc_resize(memory->uses, (memory->count + 1) * sizeof *memory->uses);
    memory->uses[memory->count++] = (struct memory_use){.pid = pid, .source = source};
}

/* A template that has learnt replaces the one that it was forked from, and has the same pages. */
static void replace_lost_sources(struct memory_scanner *survey, const struct deployment *deployment)
{
    const struct process *source = branch_source(&deployment->branch);

    LIST_EACH (replica, &deployment->replicas, struct replica, link) {
        struct memory_use *use = find_use(survey, replica->process ? replica->process->pid : 0);
        if (source && use && use->source && !find_use(survey, use->source))
            use->source = source->pid;
    }
}

static void start(uv_timer_t *timer)
{
    struct memory_scanner *survey = CONTAINER_OF(timer, struct memory_scanner, timer);
    struct processes *processes = &survey->deployments->loader->processes;

    survey->memory = (struct memory_scan){.spilled_bytes = memory_scanner_spilled_bytes(survey),
                                          .done = on_done};
    survey->had_nameless = false;
    add_pid(&survey->memory, getpid(), 0);
    add_pid(&survey->memory, processes->supervisor.pid, 0);
    LIST_EACH (process, &processes->all, struct process, link) {
        survey->had_nameless |= !process->pid;
        if (process->pid && !process->is_gone)
            add_pid(&survey->memory, process->pid, process->template_pid);
    }
    qsort(survey->memory.uses, survey->memory.count, sizeof *survey->memory.uses, by_pid);
    LIST_EACH (deployment, &survey->deployments->all, struct deployment, link)
        replace_lost_sources(survey, deployment);

    survey->is_running = true;
    survey->is_wanted = survey->is_urgent = false;
    survey->started_ns = uv_hrtime();
    memory_scan_start(&survey->memory, timer->loop);
}

uint64_t memory_scanner_private_bytes(const struct memory_scanner *survey,
                                      const struct process *process)
{
    if (!process || !survey->last_count)
        return 0;
    struct memory_use wanted = {.pid = process->pid};
    const struct memory_use *use =
        bsearch(&wanted, survey->last_uses, survey->last_count, sizeof wanted, by_pid);

    return use ? use->private_bytes : 0;
}

bool memory_scanner_poll_core(struct memory_scanner *survey)
{
    uint64_t core_bytes = memory_anonymous_bytes(getpid());
    uint64_t bytes = core_bytes + memory_scanner_spilled_bytes(survey);

    if (!survey->complete_ns || !core_bytes)
        return false;
    survey->others_bytes = units_less(survey->others_bytes + core_bytes, survey->core_bytes);
    survey->core_bytes = core_bytes;
    if (units_max(bytes, survey->told_bytes) - units_min(bytes, survey->told_bytes) < MIB(1))
        return false;
    survey->told_bytes = bytes;
    return true;
}

void memory_scan_soon(struct memory_scanner *survey)
{
    if (survey->is_wanted || !survey->deployments)
        return;
    survey->is_wanted = true;
    if (!survey->is_running) {
        uint64_t delay_ns = units_max(INTERVAL_MIN_NS, survey->memory.cpu_ns * INTERVAL_IN_SURVEYS);
        uv_timer_start(&survey->timer, start, units_ms_until(delay_ns, 0), 0);
    }
}

void memory_scan_now(struct memory_scanner *survey)
{
    survey->is_wanted = survey->is_urgent = true;
    if (!survey->is_running && survey->deployments)
        uv_timer_start(&survey->timer, start, 0, 0);
}

void memory_scanner_init(struct memory_scanner *survey, struct deployments *deployments)
{
    *survey = (struct memory_scanner){.deployments = deployments};
    uv_timer_init(deployments->loop, &survey->timer);
}

void memory_scanner_fini(struct memory_scanner *survey)
{
    survey->deployments = NULL;
    free(survey->last_uses);
    survey->last_count = 0;
    uv_close((uv_handle_t *)&survey->timer, NULL);
}
