/* Dynamic batching: when a batch starts, and which calls are in it. Pure.
 *
 * The oldest waiting call is always in the next batch, so none starves. Calls of the same group
 * join it, nearest in length first, while the rows fit and the padding costs less than another
 * batch.
 *
 * A batch that is not full waits as long as the user asked. With no such setting it "lingers" only
 * for callers that are expected, since those that the last batch answered often send again at once.
 * It lingers for a fraction of a batch's measured fixed cost, which is what it may save, and ever
 * more rarely while that fails to pay. A lone caller never waits.
 *
 * A batch's work is its rows times its greatest length. After a batch runs out of memory, work is
 * limited to half of that batch's. The limit doubles every 32 successes, and ends after 30 s. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define BATCH_WAIT_IF_IT_PAYS (UINT64_MAX - 1)

/* The caller may change the limits at any time. */
struct batch_limits {
    uint32_t rows_max;    /* A call with more rows runs alone. */
    uint32_t concurrency; /* How many batches may run at once. */
    uint64_t wait_ns;     /* The longest wait from a call's arrival, or BATCH_WAIT_IF_IT_PAYS. */
};

struct batch_call {
    uint64_t id; /* Ids ascend in order of arrival. */
    uint64_t group;
    uint32_t rows;
    uint32_t length; /* 0 where nothing is padded. */
    uint64_t arrived_ns;
};

struct batch_size {
    uint32_t calls;
    uint64_t work;
};

/* A batch's time, fitted to recent batches as `fixed_ns + unit_ns * work`. */
struct batch_cost {
    double fixed_ns, unit_ns;
    double weight, mean_work, mean_ns, work_spread, shared_spread;
    uint64_t batches;
    bool is_known;
};

/* Zero the struct, then set `limits`. */
struct batcher {
    struct batch_limits limits;
    struct batch_call *waiting; /* Oldest first. */
    size_t waiting_count, waiting_capacity;
    uint64_t waiting_rows;
    uint32_t running;

    struct batch_cost cost;
    uint64_t work_max; /* The limit on work since memory ran out, or 0. */
    uint64_t work_max_ends_ns;
    unsigned successes; /* Batches that have succeeded since memory ran out. */

    uint64_t ended_ns;       /* When the last batch ended. */
    size_t callers;          /* Callers at `ended_ns`, answered or waiting. */
    uint64_t lingering_ns;   /* When the wait for more calls began, or 0. */
    size_t lingering_count;  /* How many calls were waiting at `lingering_ns`. */
    unsigned skips, backoff; /* Batches left to start at once; and how many after a vain wait. */
};

void batch_fini(struct batcher *batcher);

void batch_add(struct batcher *batcher, struct batch_call call);

/* Removes the call if it is still waiting. O(waiting). */
void batch_cancel(struct batcher *batcher, uint64_t id);

static inline bool batch_is_full(const struct batcher *batcher)
{
    return batcher->waiting_rows >= batcher->limits.rows_max;
}

/* Returns when the next batch should start, or NEVER until a call is added or a batch ends. */
uint64_t batch_due_ns(struct batcher *batcher, uint64_t now_ns);

/* Writes the ids of the next batch to `ids`, oldest first, and returns how many. Some call must be
 * waiting, and `ids` must have room for all that are. O(waiting log waiting). */
size_t batch_choose(const struct batcher *batcher, uint64_t *ids);

/* Starts the batch that batch_choose() proposed, or a prefix of it. O(waiting). */
struct batch_size batch_start(struct batcher *batcher, const uint64_t *ids, size_t count,
                              uint64_t now_ns);

enum batch_outcome { BATCH_SUCCEEDED, BATCH_FAILED, BATCH_RAN_OUT_OF_MEMORY };

struct batch_end {
    struct batch_size size;
    enum batch_outcome outcome;
    uint64_t took_ns;
    uint32_t unclaimed; /* Requests that still wait in the deployment's queue. */
};

void batch_finish(struct batcher *batcher, struct batch_end end, uint64_t now_ns);
