/* Host memory: what our processes use, and how much they may.
 *
 * Reading a large process's figures takes milliseconds, so a survey runs on libuv's thread pool. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <uv.h>

struct memory_use {
    pid_t pid;
    pid_t source; /* The process in the survey that it was forked from, or 0. See overlap.h. */

    /* Each is 0 if it has gone. The first two include those of its descendants that are not in the
     * survey themselves, nor below one that is. */
    uint64_t pss_bytes;
    uint64_t private_bytes; /* Dirty and its own: what one more copy would cost. */
    uint64_t resident_bytes;
    uint64_t anonymous_bytes; /* As memory_anonymous_bytes() has it. */
    /* Its part of shared memory, which may be a file's or only its own. This and its PSS include
     * the files of unlinked.h that it has open and has not mapped. */
    uint64_t shmem_bytes;
    uint64_t descendants_bytes; /* The part of its PSS that is theirs. */
};

/* Just that one figure, which is quick to get. Under gVisor it includes the pages of files. */
uint64_t memory_anonymous_bytes(pid_t pid);

/* How far its resident size is below its peak. */
uint64_t memory_below_peak_bytes(pid_t pid);

/* Both are 0 if the kernel does not say. */
struct memory_machine {
    uint64_t total_bytes, available_bytes;
};

struct memory_machine memory_read_machine(void);

struct memory_scan {
    struct memory_use *uses;
    size_t count;
    uint64_t spilled_bytes; /* What this process's own files take in memory. The caller knows. */

    /* All that these processes together may use. What is free is read before and after they are
     * measured, which gives two figures. */
    uint64_t least_budget_bytes, most_budget_bytes;
    bool is_cgroup_bound; /* A cgroup allows less than the machine has. */
    bool saw_exit;        /* A process was exiting, with memory that was in use and in no PSS. */
    uint64_t droppable_bytes; /* The part of their PSS that is pages of files on a disk. */
    /* In use, but in no process's PSS. A process that has exited keeps its part of shared pages for
     * as long as any program is reading its files in /proc. This is a lower bound. */
    uint64_t unlisted_bytes;
    bool is_incomplete; /* We were out of descriptors, so no figure can be trusted. */
    uint64_t cpu_ns;    /* The survey's CPU time. */
    void (*done)(struct memory_scan *survey);

    uv_work_t work; /* Private. */
};

/* The caller owns `survey`, has set each pid and source, `count`, `spilled_bytes` and `done`, and
 * leaves it alone until `done`, which always runs, later, on the loop. */
void memory_scan_start(struct memory_scan *survey, uv_loop_t *loop);

/* The survey itself, which blocks. `root` is where /proc and /sys are: "" for this machine's.
 *
 * The budget is the least that the machine or any cgroup above us allows: what is free there or
 * can be reclaimed, plus what these processes have already. Swap does not count. */
void memory_scan_run(struct memory_scan *survey, const char *root);
