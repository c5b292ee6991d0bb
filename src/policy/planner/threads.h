/* How many threads a replica's numeric libraries may start. Pure.
 *
 * Left alone, each starts one for every core of the host, and replicas then spend their time
 * spinning in each other's way. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define THREADS_UNDECLARED (-1.0)

struct threads_need {
    double cpus; /* For each replica, or THREADS_UNDECLARED. */
    uint32_t replicas;
    uint32_t threads; /* The answer: at least 1. */
};

/* A declared amount is granted, as far as the deployment's own replicas fit on `cores` together.
 * Replicas that declare nothing share equally what is left. */
void threads_share(struct threads_need *claims, size_t count, double cores);
