/* Measures how much host memory there is, and what each of our processes uses.
 *
 * Reading a large process's figures takes the kernel milliseconds. So a scan runs off the loop,
 * only after something has happened, and for at most 1% of a core unless replicas are starting. */
#pragma once

#include "machine/memory.h"
#include "policy/memory/budget.h"

struct deployments;
struct process;

struct memory_scanner {
    struct memory_scan memory; /* The scan in progress. */
    struct memory_scan last;   /* The last complete scan, with `private_bytes` of 0 for replicas. */
    struct deployments *deployments; /* NULL after memory_scanner_fini(). */
    uv_timer_t timer;
    uv_work_t work;
    uint64_t started_ns;
    uint64_t complete_ns; /* When the last complete scan began. */
    bool had_unknown_pid; /* A process had no pid yet when this scan began. */

    struct budget budget;
    uint64_t others_bytes;     /* The memory of our processes other than replicas. */
    uint64_t core_bytes;       /* Of `others_bytes`, the core's anonymous memory. */
    uint64_t orphans_bytes;    /* Of `others_bytes`, orphans that the supervisor has adopted. */
    const char *budget_source; /* "cgroup" or "machine"; NULL before the first scan. */
    /* The size of the core's spill files in memory, which no PSS shows. Set by ingress. */
    const uint64_t *spilled_bytes;
    uint64_t reported_bytes; /* The core's buffers and files, when they last caused a plan. */
    bool is_running, is_wanted, is_urgent;
};

/* `scanner` must outlive the loop. */
void memory_scanner_init(struct memory_scanner *scanner, struct deployments *deployments);
void memory_scanner_fini(struct memory_scanner *scanner);

/* Updates `others_bytes` with the core's own memory, in microseconds. Returns whether that and its
 * spill files have changed by enough to plan again. */
bool memory_scanner_poll_core(struct memory_scanner *scanner);

/* Returns the private memory of a process that is counted in `others_bytes`; otherwise, or for a
 * NULL process, 0. */
uint64_t memory_scanner_private_bytes(const struct memory_scanner *scanner,
                                      const struct process *process);

/* Schedules a scan, within the limit on CPU time. It is cheap enough to call for each request. */
void memory_scan_soon(struct memory_scanner *scanner);

/* Scans at once, for a plan that is waiting for the figures. */
void memory_scan_now(struct memory_scanner *scanner);
