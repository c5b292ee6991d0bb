/* Chooses the settings that `hotdesk tune` tries next, and the best of them. Pure.
 *
 * Each trial costs a start, so this hill-climbs. On each device it begins with one replica on all
 * the cores, and then changes one thing at a time in the best trial so far: batching, twice the
 * replicas for as long as that pays, and one thread. The GPU and the CPU take turns. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TUNING_TRIALS_MAX = 24, TUNING_REPLICAS_MAX = 32 };

struct tuning_trial {
    bool on_gpu, batches;
    uint32_t replicas, threads;
    double gpu_share; /* Each replica's share of a GPU, or 0 to leave it to the app. */

    /* The results. */
    double rate;           /* Requests per second, or 0 after a failure. */
    double alone_s, p99_s; /* The median latency with one client, and the p99 with many. */
    double batch_rows;     /* The mean size of a batch, or 0 if nothing batches. */
    char *failure;         /* Why there is no rate, or NULL. */
};

struct tuning {
    uint32_t cores;
    size_t gpu_count; /* The machine's GPUs. */
    bool has_gpu;     /* The app uses a GPU. */
    bool is_out_of_time;
    struct tuning_trial trials[TUNING_TRIALS_MAX];
    size_t count;
};

/* Picks settings for the caller to measure and add to `trials`. Returns false if none are left. */
bool tuning_next(const struct tuning *tuning, struct tuning_trial *next);

/* Returns a device's best trial, or NULL. A later trial must win clearly, so that noise never
 * chooses the costlier settings. */
const struct tuning_trial *tuning_best_on(const struct tuning *tuning, bool on_gpu);

/* Returns the best trial of all. The GPU must win by a wide margin, since it costs far more. */
const struct tuning_trial *tuning_best(const struct tuning *tuning);
