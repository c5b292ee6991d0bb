/* Which settings to try next, and which were best. Pure.
 *
 * Each trial costs a start, so it climbs rather than tries everything. On each device it begins
 * with one replica on all the cores, and then changes one thing at a time in the best so far:
 * batching, twice the replicas for as long as that pays, and one thread. The devices take turns. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TUNING_TRIALS_MAX = 24, TUNING_REPLICAS_MAX = 32 };

struct tuning_trial {
    bool on_gpu, batches;
    uint32_t replicas, threads;
    double rate; /* Requests a second; 0 if it failed, or did not do what it was to try. */
};

struct tuning {
    uint32_t cores;
    bool has_gpu;
    struct tuning_trial trials[TUNING_TRIALS_MAX];
    size_t count;
};

/* Returns false if nothing is left to try. Otherwise measure `*next`, and add it to `trials`. */
bool tuning_next(const struct tuning *tuning, struct tuning_trial *next);

/* NULL if none has worked. A later trial must win clearly, so noise never chooses the costlier. */
const struct tuning_trial *tuning_best_on(const struct tuning *tuning, bool on_gpu);

/* Of both devices. The GPU must win by far more, since it costs far more. */
const struct tuning_trial *tuning_best(const struct tuning *tuning);
