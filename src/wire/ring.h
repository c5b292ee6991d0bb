/* The core's side of the ring, which ring_memory.h describes.
 *
 * Replicas run users' code, so the memory may hold anything. The core keeps its own copy of the
 * tickets, and relies on only two things there: who holds an offer, which the caller must check is
 * a living consumer, and the statuses, which decide only who is notified, and whether a dead
 * replica's last claim is requeued. */
#pragma once

#include "base/bytes.h"
#include "wire/ring_memory.h"

struct ring {
    struct ring_memory *memory;
    int fd;
    unsigned lane_count;
    struct ring_lane_state *lane_states; /* One for each lane. */
};

struct ring_offer {
    void *item; /* Comes back from ring_collect(). */
    uint64_t id, order;
    bool alone;
    bool has_affinity; /* Excludes every consumer until ring_exclude() narrows the mask. */
    bool fetch;        /* Keeps the payload out of the ring, whatever its size. */
    struct bytes head, body;
};

/* Returns 0 or a negative errno. */
int ring_init(struct ring *ring, unsigned lane_count);
void ring_fini(struct ring *ring);

bool ring_has_room(const struct ring *ring, unsigned lane);
void ring_set_has_more(struct ring *ring, unsigned lane, bool has_more);

/* Returns how many offers are open, or claimed and not yet returned by ring_collect(). */
unsigned ring_offered(const struct ring *ring, unsigned lane);

/* Puts a request in the ring, which must have room. Returns its ticket, a sequence number. */
uint64_t ring_offer(struct ring *ring, unsigned lane, const struct ring_offer *offer);

void ring_exclude(struct ring *ring, unsigned lane, uint64_t ticket, uint64_t excluded);

/* Takes an offer back. Returns RING_WITHDRAWN, or the index of a consumer that claimed it first. */
unsigned ring_withdraw(struct ring *ring, unsigned lane, uint64_t ticket);

/* Removes the oldest claimed offer, and returns its item, or NULL. `*ring_index` gets the consumer
 * that claimed it. Linear in the offers while any is restricted to certain consumers. */
void *ring_collect(struct ring *ring, unsigned lane, unsigned *ring_index);

void ring_open_consumer(struct ring *ring, unsigned ring_index);
void ring_close_consumer(struct ring *ring, unsigned ring_index);

static inline struct consumer_status *ring_status(const struct ring *ring, unsigned ring_index)
{
    return &ring->memory->statuses[ring_index];
}

/* Whether a consumer has been ready for one of a lane's requests while running another. Only the
 * capacity that the server advertises depends on it. */
static inline bool ring_overlaps(const struct ring *ring, unsigned lane)
{
    return ring->memory->lanes[lane].overlaps;
}

/* Changes a consumer's state if it is still `from`. */
static inline bool ring_change_state(struct consumer_status *status, uint32_t from, uint32_t to)
{
    return atomic_compare_exchange_strong(&status->state, &from, to);
}
