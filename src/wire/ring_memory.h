/* The memory that a deployment's consumers share with the core: a ring for each lane, which holds
 * the head of its queue, and a status for each consumer, which says whether it wants work.
 *
 * A request in the ring is an offer. Each offer has a ticket, which counts up, and a word that
 * holds the ticket and the offer's holder. The word changes from RING_OPEN once, by
 * compare-and-swap: to the ring index of the consumer that claims it, or to RING_WITHDRAWN. A
 * consumer copies the entry first and swaps second. Success proves that the copy was whole, and
 * lets the core reuse the entry.
 *
 * No notification is lost, because each side writes before it reads, in one total order: the core
 * offers and then reads the statuses; a consumer sets RING_ASLEEP and then looks for offers again.
 *
 * ring.h is the core's side, and ring_claim.h is a consumer's. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum {
    RING_ENTRIES = 128,
    RING_PAYLOAD_BYTES = 8192 - 32,
    RING_CONSUMERS_MAX = 2048, /* Counts closed ones too. A ring index indexes `statuses`. */

    RING_OPEN = 0xffff,
    RING_WITHDRAWN = 0xfffe,
};

enum ring_flag {
    RING_FETCH = 1, /* The payload did not fit, and must be asked for. */
    RING_ALONE = 2, /* Needs an idle consumer, which claims nothing else until it ends. */
};

struct ring_entry {
    uint64_t id;
    uint64_t order;            /* The order of arrival, across lanes. */
    _Atomic uint64_t excluded; /* The ring_consumer_bit()s of consumers that may not claim it. */
    uint32_t flags, size;
    char payload[RING_PAYLOAD_BYTES];
};

struct ring_lane {
    _Alignas(64) _Atomic uint64_t oldest, next; /* Only offers in this range may be unclaimed. */
    _Atomic uint32_t has_more; /* More requests are waiting than fit in the ring. */
    _Atomic uint32_t overlaps; /* A consumer has been ready for a request while it ran another. */
    _Alignas(64) _Atomic uint64_t words[RING_ENTRIES];
    _Alignas(4096) struct ring_entry entries[RING_ENTRIES];
};

enum consumer_state {
    RING_BUSY,     /* The consumer will look at the ring again by itself. */
    RING_ASLEEP,   /* The consumer will not look until it is notified. */
    RING_NOTIFIED, /* The core has sent WIRE_NOTIFY. */
    RING_LATE,     /* The consumer was slow to wake, so the core notifies others. */
};

struct consumer_status {
    _Atomic uint32_t state;
    _Atomic uint32_t lanes;     /* While asleep: a bit for each lane with a free slot. */
    _Atomic uint32_t running;   /* Slots in use, even by cancelled calls and background tasks. */
    _Atomic uint32_t is_closed; /* Set by the core: claim nothing more. */
    /* The id of the request last claimed, from just before the claim until user code starts on it.
     * If the replica dies meanwhile, the core requeues that request. */
    _Atomic uint64_t unstarted;
};

struct ring_memory {
    _Atomic uint32_t status_count; /* No status at this index or above is in use. */
    _Alignas(64) struct consumer_status statuses[RING_CONSUMERS_MAX];
    struct ring_lane lanes[];
};

static inline size_t ring_memory_bytes(unsigned lane_count)
{
    return sizeof(struct ring_memory) + lane_count * sizeof(struct ring_lane);
}

/* Returns a consumer's bit in an excluded mask. Ring indexes 64 apart share a bit. */
static inline uint64_t ring_consumer_bit(unsigned ring_index)
{
    return UINT64_C(1) << ring_index % 64;
}

static inline uint64_t ring_word(uint64_t ticket, unsigned holder)
{
    return ticket << 16 | holder;
}
