/* A deployment's batch statistics, summed over its replicas for each batched function or model. */
#pragma once

#include <jansson.h>
#include <stdint.h>

/* Further names, and longer texts, in replicas' messages are ignored. */
enum { BATCHES_NAMES_MAX = 64, BATCHES_TEXT_BYTES_MAX = 1024 };

struct batch_stats {
    char *name;        /* The function's or model's name, which is the user's text. */
    char *off_because; /* Why the calls, or some of them, are not batched; or NULL. */
    uint64_t batches, calls, rows;
    uint64_t largest_rows, rows_max;
};

/* A deployment's batch statistics, for each batched function or model. Zeroed means empty. */
struct batches {
    struct batch_stats stats[BATCHES_NAMES_MAX];
    unsigned count;
    uint64_t runs, calls; /* The batches that have run, and the calls in them, over all names. */
};

void batches_fini(struct batches *batches);

/* Adds the counts of a "batched" message, which cover the time since that replica's last one. */
void batches_on_message(struct batches *batches, json_t *message);

json_t *batches_describe(const struct batches *batches);
