/* What holds one deployment back, and what to do about it. Pure.
 *
 * Each rule speaks only on evidence: what is unknown, or has been seen too briefly, yields no
 * finding. docs/explain.md gives the thresholds. */
#pragma once

#include "policy/advice/meter.h"
#include "policy/planner/footprint.h"
#include "policy/planner/plan.h"

/* What the rules look at. Strings are borrowed, and NULL where there is nothing to say. */
struct symptoms {
    struct totals recent;
    struct totals longest;   /* Over METER_WINDOW_MAX_NS, since turns can take minutes. */
    uint64_t oldest_wait_ns; /* Of the requests that are waiting now. */

    uint32_t replicas, max_replicas;
    uint32_t group_size; /* Replicas in a process. */
    bool has_seat;       /* Its replicas are given a GPU. */
    bool has_gpu_memory; /* One has been seen to hold some. */
    uint64_t swap_ns;    /* What it takes to get a replica back. */
    const char *rival;   /* To whom it last gave its room. */

    /* What has lately kept it from having more replicas, and the planner's words for that. */
    enum plan_why limit;
    const char *limit_reason;

    struct footprint footprint; /* Of the replica that has leaked most, */
    uint64_t leaker;            /* which has this number, */
    uint64_t shared_bytes;      /* maps this much beyond its own, */
    uint64_t loaded_bytes;      /* and began with this much. */

    const char *blocked_at;          /* Where its event loop was last found blocked. */
    const char *not_batched_because; /* Although that was asked for. */
    const char *not_forked_because, *weights_not_shared_because;
};

struct finding {
    const char *code;
    double severity; /* From 0 to 1: roughly, how much of what it could do is lost. */
    char *summary, *evidence, *advice;
    const void *owner; /* The caller's. */
    size_t order;      /* In which it was found. */
};

/* Zeroed means empty. */
struct findings {
    struct finding *items;
    size_t count;
};

void findings_add(struct findings *findings, const struct symptoms *symptoms, const void *owner);

/* Worst first. */
void findings_sort(struct findings *findings);

void findings_fini(struct findings *findings);
