#include "policy/queue/batch.h"

#include "base/alloc.h"
#include "base/units.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define COST_DECAY 0.95 /* Each new batch multiplies the weight of older ones by this. */
#define SPREAD_MIN 0.2  /* A slope is fitted only if work varies by this part of its mean. */

/* The wait for more calls ends after 1/8 of a batch's fixed cost with no arrival, or 1/2 in all. */
enum { PAUSE_DIVISOR = 8, LINGER_DIVISOR = 2 };
#define LINGER_MAX_NS MS(250)
enum { BACKOFF_MAX = 32 };

enum { SUCCESSES_TO_GROW = 32 };
#define SHORTAGE_NS SECONDS(30)

enum { PROBE_BATCHES = 3, PROBE_PERIOD_MIN = 8, PROBE_PERIOD_MAX = 256 };

void batch_fini(struct batcher *batcher)
{
    free(batcher->waiting);
}

void batch_add(struct batcher *batcher, struct batch_call call)
{
    if (batcher->waiting_count == batcher->waiting_capacity) {
        batcher->waiting_capacity = 2 * batcher->waiting_capacity + 16;
        batcher->waiting = alloc_resize(batcher->waiting, batcher->waiting_capacity * sizeof call);
    }
    if (call.arrived_ns >= batcher->work_max_ends_ns)
        batcher->work_max = 0;
    batcher->waiting[batcher->waiting_count++] = call;
    batcher->waiting_rows += call.rows;
}

/* Removes the calls in `ids`, which ascend, from those that wait. Returns their size. */
static struct batch_size take(struct batcher *batcher, const uint64_t *ids, size_t count)
{
    uint64_t rows = 0, longest = 1;
    size_t kept = 0;
    uint32_t taken = 0;

    for (size_t i = 0; i < batcher->waiting_count; i++) {
        struct batch_call call = batcher->waiting[i];
        if (taken < count && call.id == ids[taken]) {
            taken++;
            rows += call.rows;
            longest = units_max(longest, call.length);
        } else {
            batcher->waiting[kept++] = call;
        }
    }
    batcher->waiting_count = kept;
    batcher->waiting_rows -= rows;
    return (struct batch_size){taken, rows * longest};
}

void batch_cancel(struct batcher *batcher, uint64_t id)
{
    take(batcher, &id, 1);
    if (!batcher->waiting_count)
        batcher->lingering_ns = 0;
}

/* ---- When a batch starts ---- */

static uint64_t linger_until_ns(const struct batcher *batcher)
{
    if (batcher->waiting_count >= batcher->callers || batcher->skips)
        return 0;

    uint64_t fixed_ns = (uint64_t)batcher->cost.fixed_ns;
    uint64_t newest_ns = batcher->waiting[batcher->waiting_count - 1].arrived_ns;
    return units_min(units_max(newest_ns, batcher->ended_ns) + fixed_ns / PAUSE_DIVISOR,
                     batcher->ended_ns + units_min(fixed_ns / LINGER_DIVISOR, LINGER_MAX_NS));
}

uint64_t batch_due_ns(struct batcher *batcher, uint64_t now_ns)
{
    if (!batcher->waiting_count || batcher->running >= batcher->limits.concurrency)
        return NEVER;
    if (batch_is_full(batcher))
        return now_ns;
    if (batcher->limits.wait_ns != BATCH_WAIT_IF_IT_PAYS)
        return units_after(batcher->waiting[0].arrived_ns, batcher->limits.wait_ns);

    uint64_t due_ns = linger_until_ns(batcher);
    if (due_ns > now_ns && !batcher->lingering_ns) {
        batcher->lingering_ns = now_ns;
        batcher->lingering_count = batcher->waiting_count;
    }
    return due_ns;
}

/* Waits for more calls less often if the last wait did not pay. Each call that arrived meanwhile
 * saved a batch's fixed cost, and each that was already waiting lost the time. */
static void review_lingering(struct batcher *batcher, uint64_t now_ns)
{
    if (!batcher->lingering_ns) {
        batcher->skips -= batcher->skips > 0;
        return;
    }
    double present = (double)batcher->lingering_count;
    double saved_ns = ((double)batcher->waiting_count - present) * batcher->cost.fixed_ns;
    if (saved_ns > present * (double)(now_ns - batcher->lingering_ns)) {
        batcher->backoff /= 2;
    } else {
        batcher->skips = batcher->backoff;
        batcher->backoff = (unsigned)units_min(2 * batcher->backoff + 1, BACKOFF_MAX);
    }
    batcher->lingering_ns = 0;
}

/* ---- Which calls are in it ---- */

struct candidate {
    const struct batch_call *call;
    uint32_t distance; /* How far its length is from that of the oldest call. */
};

static int compare_candidates(const void *left, const void *right)
{
    const struct candidate *this = left, *that = right;

    if (this->distance != that->distance)
        return this->distance < that->distance ? -1 : 1;
    return (this->call > that->call) - (this->call < that->call);
}

/* Returns whether to allow almost no padding, in order to measure another size. Steady traffic
 * makes equal batches, which can never correct a wrong fit. Probes follow batch 8, 16, 32 and so
 * on. */
static bool is_probe(const struct batch_cost *cost)
{
    uint64_t period = PROBE_PERIOD_MIN;

    while (period < PROBE_PERIOD_MAX && 2 * period <= cost->batches)
        period *= 2;
    return cost->batches >= period && cost->batches % period < PROBE_BATCHES;
}

/* Returns whether the padding is worth it. As a batch grows, each row's part of the fixed cost
 * falls and its part of the padding rises. The sum is least where the two are equal. */
static bool padding_pays(const struct batch_cost *cost, uint64_t padding, uint64_t useful)
{
    if (padding <= useful / 8)
        return true;
    if (is_probe(cost))
        return false;
    if (!cost->is_known)
        return padding <= useful;
    return (double)padding * cost->unit_ns <= cost->fixed_ns;
}

size_t batch_choose(const struct batcher *batcher, uint64_t *ids)
{
    const struct batch_call *oldest = batcher->waiting;
    size_t candidate_count = 0, count = 0;
    uint64_t rows = 0, useful = 0, longest = 0;

    assert(batcher->waiting_count);
    struct candidate *candidates = alloc_zeroed(batcher->waiting_count, sizeof *candidates);
    for (const struct batch_call *call = oldest; call < oldest + batcher->waiting_count; call++)
        if (call->group == oldest->group)
            candidates[candidate_count++] =
                (struct candidate){call, (uint32_t)llabs((long long)call->length - oldest->length)};
    qsort(candidates, candidate_count, sizeof *candidates, compare_candidates);

    for (size_t i = 0; i < candidate_count; i++) {
        const struct batch_call *call = candidates[i].call;
        uint64_t length = units_max(call->length, 1), own = call->rows * length;
        uint64_t work = (rows + call->rows) * units_max(longest, length);
        if (count && (rows + call->rows > batcher->limits.rows_max ||
                      (batcher->work_max && work > batcher->work_max) ||
                      !padding_pays(&batcher->cost, work - useful - own, useful + own)))
            continue;
        ids[count++] = call->id;
        rows += call->rows;
        useful += own;
        longest = units_max(longest, length);
    }
    free(candidates);
    qsort(ids, count, sizeof *ids, units_compare);
    return count;
}

struct batch_size batch_start(struct batcher *batcher, const uint64_t *ids, size_t count,
                              uint64_t now_ns)
{
    review_lingering(batcher, now_ns);
    batcher->running++;
    return take(batcher, ids, count);
}

/* ---- Measuring batches ---- */

/* Refits the cost by least squares, in which older batches weigh less. */
static void measure(struct batch_cost *cost, double work, double took_ns)
{
    if (++cost->batches == 2) /* Drop the first batch, which included warming up. */
        *cost = (struct batch_cost){.batches = 2};

    double work_off = work - cost->mean_work;
    cost->weight = cost->weight * COST_DECAY + 1;
    cost->mean_work += work_off / cost->weight;
    cost->mean_ns += (took_ns - cost->mean_ns) / cost->weight;
    cost->work_spread = cost->work_spread * COST_DECAY + work_off * (work - cost->mean_work);
    cost->shared_spread = cost->shared_spread * COST_DECAY + work_off * (took_ns - cost->mean_ns);

    if (sqrt(cost->work_spread / cost->weight) > SPREAD_MIN * cost->mean_work) {
        cost->unit_ns = fmax(cost->shared_spread / cost->work_spread, 0);
        cost->fixed_ns = fmax(cost->mean_ns - cost->unit_ns * cost->mean_work, 0);
        cost->is_known = true;
    }
    /* Until the fit has a slope, count all time as fixed. Waiting will soon bring other sizes. */
    cost->fixed_ns = cost->is_known ? fmin(cost->fixed_ns, cost->mean_ns) : cost->mean_ns;
}

void batch_finish(struct batcher *batcher, struct batch_end end, uint64_t now_ns)
{
    assert(batcher->running);
    batcher->running--;
    batcher->ended_ns = now_ns;
    batcher->callers = end.size.calls + batcher->waiting_count + end.unclaimed;

    switch (end.outcome) {
    case BATCH_SUCCEEDED:
        measure(&batcher->cost, (double)end.size.work, (double)end.took_ns);
        /* Raise the limit again, since a neighbour may have caused the shortage. */
        if (batcher->work_max && ++batcher->successes % SUCCESSES_TO_GROW == 0)
            batcher->work_max = units_after(batcher->work_max, batcher->work_max);
        break;
    case BATCH_RAN_OUT_OF_MEMORY:
        batcher->work_max = units_max(end.size.work / 2, 1);
        batcher->work_max_ends_ns = units_after(now_ns, SHORTAGE_NS);
        batcher->successes = 0;
        break;
    case BATCH_FAILED:
        break;
    }
}
