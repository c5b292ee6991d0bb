#include "policy/planner/footprint.h"

/* Growth counts as a leak after this many rises under different requests. A rise is 1/RISE_PARTS of
 * the size, and at least RISE_MIN_BYTES. */
enum { LEAK_RISES = 4, RISE_PARTS = 32 };
#define RISE_MIN_BYTES MIB(4)

/* A first request that has run this long is assumed to have allocated all that it will. */
#define WARM_UP_NS SECONDS(2)

void footprint_observe_rough(struct footprint *footprint, uint64_t own_bytes, uint64_t now_ns)
{
    footprint->low_bytes = units_min(footprint->low_bytes, own_bytes);
    if (own_bytes >= footprint->low_bytes + MIB(1)) {
        footprint->low_bytes = own_bytes;
        footprint->rose_ns = now_ns;
    }
    footprint->own_bytes = own_bytes;
}

static void find_kept(struct footprint *footprint, uint64_t now_ns)
{
    uint64_t own_bytes = footprint->own_bytes;

    footprint->kept_bytes = units_min(footprint->kept_bytes, own_bytes);
    footprint->pending_bytes = units_min(footprint->pending_bytes, own_bytes);
    if (!footprint->busy_since_ns)
        footprint->kept_bytes = own_bytes;
    else if (footprint->busy_since_ns > footprint->pending_ns ||
             now_ns - footprint->pending_ns >= FOOTPRINT_SCRATCH_MAX_NS)
        footprint->kept_bytes = footprint->pending_bytes;
    else
        return;
    footprint->pending_bytes = own_bytes;
    footprint->pending_ns = now_ns;
}

static void find_normal(struct footprint *footprint)
{
    uint64_t kept_bytes = footprint->kept_bytes;
    uint64_t step_bytes = units_max(RISE_MIN_BYTES, footprint->risen_bytes / RISE_PARTS);

    if (footprint->rises < LEAK_RISES || kept_bytes < footprint->normal_bytes)
        footprint->normal_bytes = kept_bytes;
    if (kept_bytes >= footprint->risen_bytes + step_bytes) {
        footprint->rises += footprint->started > footprint->risen_started;
        footprint->risen_bytes = kept_bytes;
        footprint->risen_started = footprint->started;
    } else if (kept_bytes + step_bytes <= footprint->risen_bytes) {
        footprint->risen_bytes = kept_bytes;
        if (!footprint_leaked_bytes(footprint))
            footprint->rises = 0;
    }
}

static void find_warm(struct footprint *footprint, uint64_t now_ns)
{
    if (footprint->started && !footprint->first_started_ns)
        footprint->first_started_ns = now_ns;
    if (!footprint->is_warm || footprint->own_bytes < footprint->warm_bytes)
        footprint->warm_bytes = footprint->own_bytes;
    footprint->is_warm |= footprint->answered ||
                          (footprint->started && now_ns - footprint->first_started_ns > WARM_UP_NS);
}

void footprint_observe(struct footprint *footprint, uint64_t own_bytes, uint64_t now_ns)
{
    uint64_t grown_before = footprint_grown_bytes(footprint);

    if (!footprint->is_seen) {
        footprint->kept_bytes = footprint->pending_bytes = footprint->loaded_bytes;
        footprint->is_seen = true;
        footprint->seen_ns = now_ns;
    }
    if (footprint->was_seen_late)
        footprint->loaded_bytes = units_min(footprint->loaded_bytes, own_bytes);
    footprint_observe_rough(footprint, own_bytes, now_ns);
    find_kept(footprint, now_ns);
    find_normal(footprint);
    find_warm(footprint, now_ns);
    footprint->recent_bytes =
        units_less(footprint->recent_bytes + footprint_grown_bytes(footprint), grown_before);
    if (footprint->kept_bytes >= footprint->record_bytes + MIB(1)) {
        footprint->record_bytes = footprint->kept_bytes;
        footprint->grew_ns = now_ns;
    }
}

uint64_t footprint_grown_bytes(const struct footprint *footprint)
{
    return units_less(footprint->kept_bytes, footprint->warm_bytes);
}

uint64_t footprint_leaked_bytes(const struct footprint *footprint)
{
    return units_less(footprint->kept_bytes, footprint->normal_bytes);
}

bool footprint_rose_within(const struct footprint *footprint, uint64_t span_ns, uint64_t now_ns)
{
    return footprint->rose_ns && now_ns < footprint->rose_ns + span_ns;
}
