/* Tells the plan how much host memory there is, and what each process uses.
 *
 * Reading a large process's figures takes the kernel milliseconds, so it is done off the loop, only
 * after something has happened, and for at most a hundredth of a core unless replicas are
 * starting. */
#pragma once

#include "machine/memory.h"

#include <stdbool.h>

struct deployments;

struct survey {
    struct memory_survey memory;
    struct deployments *deployments; /* NULL once it is finished with. */
    uv_timer_t timer;
    uint64_t started_ns;
    uint64_t others_bytes;     /* What our processes other than replicas use. */
    const char *budget_source; /* "cgroup" or "machine"; NULL before the first survey. */
    /* Yours: the size of the core's files that are in memory, which no PSS shows. May be NULL. */
    const uint64_t *spilled_bytes;
    bool is_running, is_wanted, is_urgent;
};

/* Its memory must outlive the loop. */
void survey_init(struct survey *survey, struct deployments *deployments);
void survey_fini(struct survey *survey);

/* Something may have changed. It is cheap enough to call for each request. */
void survey_soon(struct survey *survey);

/* A plan is waiting for the figures. */
void survey_now(struct survey *survey);
