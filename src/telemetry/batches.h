/* What a deployment's replicas have said of their batches, summed for each thing that batches. */
#pragma once

#include <jansson.h>
#include <stdint.h>

enum { BATCHES_NAMES_MAX = 64, BATCHES_TEXT_BYTES_MAX = 1024 }; /* What exceeds them is ignored. */

struct batch_stats {
    char *name;        /* Of a function or a model. It is the user's text. */
    char *off_because; /* Why the calls, or some of them, are not batched; or NULL. */
    uint64_t batches, calls, rows;
    uint64_t largest_rows, rows_max;
};

/* Zeroed means "none". */
struct batches {
    struct batch_stats stats[BATCHES_NAMES_MAX];
    unsigned count;
};

void batches_fini(struct batches *batches);

/* Takes note of a `batched` message, whose counts are since that replica's last. */
void batches_on_message(struct batches *batches, json_t *message);

json_t *batches_describe(const struct batches *batches);
