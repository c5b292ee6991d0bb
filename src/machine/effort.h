/* What a process and its descendants are doing with the cores. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum { EFFORT_PROCESSES_MAX = 256 }; /* Further descendants are left out. */

struct effort {
    uint64_t cpu_ns; /* So far, with that of the children that they have reaped. */
    /* Some thread is running or waiting for a core, which CPU time misses on a crowded machine. */
    bool is_runnable;
};

/* It reads two small files for each thread. A process that has gone counts as nothing. */
struct effort effort_read(pid_t head);
