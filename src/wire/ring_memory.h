/* The memory that a deployment's replicas share with the core: a ring for each lane, holding the
 * head of its queue, and a sign for each replica, saying whether it wants work.
 *
 * Each offer has a ticket, which counts up, and a word that holds the ticket and the offer's
 * holder. The word changes from RING_OPEN once, by compare-and-swap: to the place of the replica
 * that claims the offer, or to RING_WITHDRAWN. A replica copies the entry first and swaps second.
 * Success proves that the copy was whole, and lets the core reuse the entry at once.
 *
 * No wake is lost, because each side writes before it reads, all in one total order: the core
 * offers and then reads the signs; a replica shows RING_ASLEEP and then looks for offers again.
 *
 * ring.h is the core's side, and ring_claim.h a replica's. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum {
    RING_ENTRIES = 128,
    RING_PAYLOAD_BYTES = 8192 - 32,
    RING_CONSUMERS_MAX = 2048, /* Replicas in any state; a place is an index of `signs`. */

    RING_OPEN = 0xffff,
    RING_WITHDRAWN = 0xfffe,
};

enum ring_flag {
    RING_FETCH = 1, /* The payload did not fit, and must be asked for. */
    RING_ALONE = 2, /* Only an idle replica may claim it, and then nothing else until it ends. */
};

struct ring_entry {
    uint64_t id;
    uint64_t order; /* Of arrival, across lanes. */
    _Atomic uint64_t
        excluded; /* Who may not claim it, as ring_consumer_bit()s. The core may change it. */
    uint32_t flags, size;
    char payload[RING_PAYLOAD_BYTES];
};

struct ring_lane {
    _Alignas(64) _Atomic uint64_t oldest, next; /* The tickets between them may be open. */
    _Atomic uint32_t has_more;                  /* More are waiting than fit. */
    _Atomic uint32_t overlaps; /* A replica has been ready for one while it ran another. */
    _Alignas(64) _Atomic uint64_t words[RING_ENTRIES];
    _Alignas(4096) struct ring_entry entries[RING_ENTRIES];
};

enum consumer_state {
    RING_BUSY,   /* It will look again by itself. */
    RING_ASLEEP, /* It must be woken to look. */
    RING_NOTIFIED,  /* The core has done so, */
    RING_LATE,   /* and has given up waiting. */
};

struct consumer_status {
    _Atomic uint32_t state;
    _Atomic uint32_t lanes;     /* While asleep: a bit for each lane with a free slot. */
    _Atomic uint32_t running;   /* Slots taken, by cancelled calls and background tasks too. */
    _Atomic uint32_t is_closed; /* Set by the core: claim nothing more. */
    /* The id of its last claim, from just before the claim until the user's code starts on it. */
    _Atomic uint64_t unstarted;
};

struct ring_memory {
    _Atomic uint32_t status_count; /* No sign from here on is in use. */
    _Alignas(64) struct consumer_status statuses[RING_CONSUMERS_MAX];
    struct ring_lane lanes[];
};

static inline size_t ring_memory_bytes(unsigned lane_count)
{
    return sizeof(struct ring_memory) + lane_count * sizeof(struct ring_lane);
}

/* Places 64 apart share one. */
static inline uint64_t ring_consumer_bit(unsigned ring_index)
{
    return UINT64_C(1) << ring_index % 64;
}

static inline uint64_t ring_word(uint64_t ticket, unsigned holder)
{
    return ticket << 16 | holder;
}
