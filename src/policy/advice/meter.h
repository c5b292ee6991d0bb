/* Where one deployment's time has gone lately. Pure. Zeroed means "nothing yet".
 *
 *   IDLE ─(a request)─▶ ACTIVE ─(a whole slice with none)─▶ IDLE
 *
 * While it is active, everything is added to an open slice, which is closed about once a second and
 * kept for METER_WINDOW_MAX_NS. Idle time has no slices and costs nothing. It does not dilute the
 * figures either, so a burst can still be explained after it has ended. */
#pragma once

#include "base/histogram.h"
#include "base/units.h"

#include <stdbool.h>
#include <stddef.h>

#define METER_SLICE_NS MS(950) /* Under the period of whoever closes them. */
#define METER_WINDOW_NS SECONDS(30)
#define METER_WINDOW_MAX_NS SECONDS(300)

/* Sums over a stretch of time. */
struct totals {
    /* Over the requests that ended. Latency is from the body's arrival to the reply's last byte. */
    struct histogram latency;
    uint64_t errors;
    uint64_t upload_ns, queue_ns, run_ns, reply_ns;
    uint64_t reader_ns; /* Of `run_ns`, that in which streams waited for their clients. */

    /* The stretch; and how much of it had a request, had several, or had some and no replica. */
    uint64_t span_ns, occupied_ns, crowded_ns, starved_ns;
    uint64_t awake_ns; /* Summed over replicas, as are the next four. */
    uint64_t cpu_ns, gpu_ns;
    uint64_t core_wait_ns; /* Its main thread could have run, and no core was free. */
    uint64_t blocked_ns;   /* One request kept the event loop from the others. */

    /* The time for which the driver said how busy its GPUs were; in which they ran anyone's
     * kernels; and for which it did not say whose. */
    uint64_t device_seen_ns, device_busy_ns, gpu_unknown_ns;

    uint64_t batches, batched; /* And the requests in them. */
    uint64_t turns;            /* Replicas that gave their room to another deployment. */
};

struct meter {
    struct totals open; /* The caller may add to it. */
    bool is_active;

    uint32_t in_flight, awake;
    uint64_t observed_ns, active_since_ns;
    struct meter_slice *slices; /* The oldest first. */
    size_t slice_count;
};

void meter_fini(struct meter *meter);

/* The counts may have changed. `in_flight` is waiting and running together. O(1). */
void meter_observe(struct meter *meter, uint32_t in_flight, uint32_t awake, uint64_t now_ns);

void meter_record_request(struct meter *meter, uint64_t queue_ns, uint64_t run_ns, bool is_error);

/* What the driver says of the time from `from_ns` to `to_ns`. */
struct meter_gpu_sample {
    uint64_t from_ns, to_ns;
    double device; /* The share in which its GPUs were busy. */
    double own;    /* The sum of its replicas' shares, or negative if that is unknown. */
};
void meter_record_gpu(struct meter *meter, struct meter_gpu_sample sample);

/* Closes the open slice if it is due, and forgets old ones. Call it at least once a second. */
void meter_tick(struct meter *meter, uint64_t now_ns);

/* The open slice, and those that lie mostly within the last `window_ns`. Linear. */
struct totals meter_sum(const struct meter *meter, uint64_t window_ns, uint64_t now_ns);

/* Requests a second in that time, idle time included. */
double meter_rate(const struct meter *meter, uint64_t window_ns, uint64_t now_ns);

/* The mean request's time. A part that is not known is negative, and is then within `other_s`.
 *
 * CUDA spins a core while it waits for the GPU, so CPU time counts only for what the GPU leaves of
 * the run. A stream's wait for its client counts as its reply, as far as those two leave room.
 * `other_s` is the rest: waiting for I/O, for another deployment, or for a neighbour. */
struct split {
    double upload_s, queue_s, host_s, gpu_s, other_s, reply_s;
};
struct split totals_split(const struct totals *totals, bool has_gpu);

/* Whether `gpu_ns` can be believed. */
bool totals_knows_gpu(const struct totals *totals);

/* 0 if there is no whole. */
static inline double totals_ratio(uint64_t part, uint64_t whole)
{
    return whole ? (double)part / (double)whole : 0;
}
