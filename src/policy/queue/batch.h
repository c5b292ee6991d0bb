/* When a batch leaves, and who is in it. Pure: the caller supplies the time.
 *
 * A batch is made of what is waiting. Its first member is always the oldest call, so none starves.
 * The others are of the same group, nearest in length first, for as long as the rows fit and the
 * padding costs less than another batch would.
 *
 * One that is not full waits as long as the user asked. Where they did not say, it waits only for
 * callers that it has reason to expect: those whom the last batch answered often come straight
 * back. That wait is a fraction of the measured cost of running a batch at all, which is what it
 * may save, and it is tried ever more rarely while it fails to pay. A lone caller never waits.
 *
 * A batch's work is its rows times its greatest length. After memory has run out, work is limited
 * to half of that batch's. The limit doubles with every 32 successes, and ends after 30 s. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define BATCH_WAIT_IF_IT_PAYS (UINT64_MAX - 1)

/* These may be changed at any time. */
struct batch_limits {
    uint32_t rows_max;    /* A call with more runs alone. */
    uint32_t concurrency; /* Batches at once. */
    uint64_t wait_ns;     /* From a call's arrival; or BATCH_WAIT_IF_IT_PAYS. */
};

struct batch_call {
    uint64_t id; /* Greater than that of any earlier call. */
    uint64_t group;
    uint32_t rows;
    uint32_t length; /* 0 where nothing is padded. */
    uint64_t arrived_ns;
};

struct batch_size {
    uint32_t calls;
    uint64_t work;
};

/* The line `fixed_ns + unit_ns * work` through recent batches, and the moments that fit it. */
struct batch_cost {
    double fixed_ns, unit_ns;
    double weight, mean_work, mean_ns, work_spread, shared_spread;
    uint64_t samples;
    bool is_known;
};

/* Zeroed but for its limits, it is empty and knows nothing. */
struct batcher {
    struct batch_limits limits;
    struct batch_call *waiting; /* Oldest first. */
    size_t waiting_count, waiting_capacity;
    uint64_t waiting_rows;
    uint32_t running;

    struct batch_cost cost;
    uint64_t work_max; /* Since memory ran out; or 0. */
    uint64_t work_max_ends_ns;
    unsigned successes; /* Since memory ran out. */

    uint64_t freed_ns;       /* When the last batch ended, */
    size_t crowd;            /* and how many callers there were then, answered or not. */
    uint64_t lingering_ns;   /* When it began to wait for them; or 0. */
    size_t lingering_count;  /* How many were waiting then. */
    unsigned rests, backoff; /* Batches to go before it waits again, and after the next failure. */
};

void batch_fini(struct batcher *batcher);

void batch_add(struct batcher *batcher, struct batch_call call);

/* Does nothing unless the call is waiting. O(waiting). */
void batch_cancel(struct batcher *batcher, uint64_t id);

static inline bool batch_is_full(const struct batcher *batcher)
{
    return batcher->waiting_rows >= batcher->limits.rows_max;
}

/* When the next batch should leave; NEVER until a call is added or a batch ends. */
uint64_t batch_due_ns(struct batcher *batcher, uint64_t now_ns);

/* Proposes the next batch, oldest first, in `ids`, which has room for all who wait. Someone must be
 * waiting. Returns how many. O(waiting log waiting). */
size_t batch_choose(const struct batcher *batcher, uint64_t *ids);

/* Starts the proposal, or a leading part of it. O(waiting). */
struct batch_size batch_start(struct batcher *batcher, const uint64_t *ids, size_t count,
                              uint64_t now_ns);

enum batch_outcome { BATCH_SUCCEEDED, BATCH_FAILED, BATCH_RAN_OUT_OF_MEMORY };

struct batch_end {
    struct batch_size size;
    enum batch_outcome outcome;
    uint64_t took_ns;
    uint32_t unclaimed; /* Requests that wait outside the replica. */
};

void batch_finish(struct batcher *batcher, struct batch_end end, uint64_t now_ns);
