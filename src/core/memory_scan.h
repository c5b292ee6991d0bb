/* Tells the plan how much host memory there is, and what each process uses.
 *
 * Reading a large process's figures takes the kernel milliseconds, so it is done off the loop, only
 * after something has happened, and for at most a hundredth of a core unless replicas are
 * starting. */
#pragma once

#include "machine/memory.h"
#include "policy/memory/budget.h"

#include <stdbool.h>

struct deployments;
struct process;

struct memory_scanner {
    struct memory_scan memory;
    struct deployments *deployments; /* NULL once it is finished with. */
    uv_timer_t timer;
    uint64_t started_ns;
    uint64_t complete_ns; /* When the last survey that has ended began. */
    bool had_nameless;    /* As this one began, a process had yet to say its pid. */

    struct memory_use *last_uses; /* Of that survey, with no figures for replicas. */
    size_t last_count;

    struct budget budget;
    uint64_t others_bytes;  /* What our processes other than replicas use. */
    uint64_t core_bytes;    /* The part of that which is the core's anonymous memory, */
    uint64_t orphans_bytes; /* and that of processes whose parents have left them to the keeper. */
    uint64_t droppable_bytes;  /* As in `memory`, but 0 if the budget is the user's. */
    const char *budget_source; /* "cgroup" or "machine"; NULL before the first survey. */
    /* Yours: the size of the core's files that are in memory, which no PSS shows. May be NULL. */
    const uint64_t *spilled_bytes;
    uint64_t told_bytes; /* The core's buffers and files, when they last called for a plan. */
    bool is_running, is_wanted, is_urgent;
};

/* Its memory must outlive the loop. */
void memory_scanner_init(struct memory_scanner *survey, struct deployments *deployments);
void memory_scanner_fini(struct memory_scanner *survey);

/* Brings `others_bytes` up to date with the core's buffers, in microseconds. Returns whether they
 * or its files have changed by enough to plan for. */
bool memory_scanner_poll_core(struct memory_scanner *survey);

/* What that process has to itself, if it is counted in `others_bytes`; or else 0. It may be NULL.
 */
uint64_t memory_scanner_private_bytes(const struct memory_scanner *survey,
                                      const struct process *process);

static inline uint64_t memory_scanner_spilled_bytes(const struct memory_scanner *survey)
{
    return survey->spilled_bytes ? *survey->spilled_bytes : 0;
}

/* Something may have changed. It is cheap enough to call for each request. */
void memory_scan_soon(struct memory_scanner *survey);

/* A plan is waiting for the figures. */
void memory_scan_now(struct memory_scanner *survey);
