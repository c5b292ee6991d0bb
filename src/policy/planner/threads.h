/* How many threads a replica's numeric libraries may start. Pure.
 *
 * By default each library starts one for every core of the host, and replicas then waste their time
 * competing for the cores. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define THREADS_UNDECLARED (-1.0)

struct threads_need {
    double cpus; /* Declared for each replica, or THREADS_UNDECLARED. */
    uint32_t replicas;
    uint32_t threads; /* The result, which is at least 1. */
};

/* Sets each `threads`. A deployment gets what it declares, as far as its own replicas fit on
 * `cores` together. Replicas that declare nothing share the rest equally. */
void threads_share(struct threads_need *needs, size_t count, double cores);
