/* What a process and its descendants are doing with the cores. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum { EFFORT_PROCESSES_MAX = 256 }; /* Further descendants are left out. */

struct cpu_use {
    uint64_t cpu_ns; /* So far, with that of the children that they have reaped. */
    /* Some thread is running or waiting for a core, which CPU time misses on a crowded machine. */
    bool is_runnable;
};

/* It reads two small files for each thread. A process that has gone counts as nothing. */
struct cpu_use process_tree_cpu(pid_t head);

/* Of all its threads, and of no descendant; 0 if it has gone. */
uint64_t process_cpu_ns(pid_t pid);

/* By a signal, and not by a debugger. */
bool process_is_stopped(pid_t pid);
