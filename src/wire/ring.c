#include "wire/ring.h"

#include "base/alloc.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct ring_lane_state {
    uint64_t oldest, next;
    uint64_t in_order_from; /* The ticket after the last offer with an affinity. */
    unsigned offered;
    void *items[RING_ENTRIES]; /* NULL where the offer has ended. */
};

int ring_init(struct ring *ring, unsigned lane_count)
{
    size_t size = ring_memory_bytes(lane_count);
    void *memory = MAP_FAILED;

    /* Sealed, since a replica that shrank the file would make the core's next read a SIGBUS. */
    int fd = memfd_create("hotdesk-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && !ftruncate(fd, (off_t)size) && !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK))
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) {
        int error = -errno;
        if (fd >= 0)
            close(fd);
        return error;
    }
    *ring =
        (struct ring){memory, fd, lane_count, alloc_zeroed(lane_count, sizeof *ring->lane_states)};
    return 0;
}

void ring_fini(struct ring *ring)
{
    munmap(ring->memory, ring_memory_bytes(ring->lane_count));
    close(ring->fd);
    free(ring->lane_states);
}

bool ring_has_room(const struct ring *ring, unsigned lane)
{
    return ring->lane_states[lane].next - ring->lane_states[lane].oldest < RING_ENTRIES;
}

void ring_set_has_more(struct ring *ring, unsigned lane, bool has_more)
{
    if (ring->memory->lanes[lane].has_more != has_more)
        ring->memory->lanes[lane].has_more = has_more;
}

unsigned ring_offered(const struct ring *ring, unsigned lane)
{
    return ring->lane_states[lane].offered;
}

uint64_t ring_offer(struct ring *ring, unsigned lane, const struct ring_offer *offer)
{
    assert(ring_has_room(ring, lane));
    struct ring_lane_state *state = &ring->lane_states[lane];
    struct ring_lane *shared = &ring->memory->lanes[lane];
    uint64_t ticket = state->next++;
    struct ring_entry *entry = &shared->entries[ticket % RING_ENTRIES];
    size_t size = offer->head.size + offer->body.size;
    bool fetch = offer->fetch || size > RING_PAYLOAD_BYTES;

    entry->id = offer->id;
    entry->order = offer->order;
    atomic_store_explicit(&entry->excluded, offer->has_affinity ? UINT64_MAX : 0,
                          memory_order_relaxed);
    entry->flags = (fetch ? RING_FETCH : 0) | (offer->alone ? RING_ALONE : 0);
    entry->size = fetch ? 0 : (uint32_t)size;
    if (!fetch) {
        memcpy(entry->payload, offer->head.data, offer->head.size);
        memcpy(entry->payload + offer->head.size, offer->body.data, offer->body.size);
    }
    state->items[ticket % RING_ENTRIES] = offer->item;
    state->offered++;
    if (offer->has_affinity)
        state->in_order_from = state->next;
    atomic_store_explicit(&shared->words[ticket % RING_ENTRIES], ring_word(ticket, RING_OPEN),
                          memory_order_release);
    atomic_store_explicit(&shared->oldest, state->oldest, memory_order_release);
    shared->next = state->next;
    return ticket;
}

void ring_exclude(struct ring *ring, unsigned lane, uint64_t ticket, uint64_t excluded)
{
    ring->memory->lanes[lane].entries[ticket % RING_ENTRIES].excluded = excluded;
}

/* Drops the core's record of an offer. Returns the index of the consumer that `word` says claimed
 * it, or RING_CONSUMERS_MAX if the word names none. */
static unsigned end_offer(struct ring_lane_state *state, uint64_t ticket, uint64_t word)
{
    state->items[ticket % RING_ENTRIES] = NULL;
    state->offered--;
    while (state->oldest < state->next && !state->items[state->oldest % RING_ENTRIES])
        state->oldest++;

    uint64_t ring_index = word - ring_word(ticket, 0);
    return ring_index < RING_CONSUMERS_MAX ? (unsigned)ring_index : RING_CONSUMERS_MAX;
}

unsigned ring_withdraw(struct ring *ring, unsigned lane, uint64_t ticket)
{
    struct ring_lane_state *state = &ring->lane_states[lane];
    assert(ticket >= state->oldest && ticket < state->next && state->items[ticket % RING_ENTRIES]);

    _Atomic uint64_t *shared = &ring->memory->lanes[lane].words[ticket % RING_ENTRIES];
    uint64_t word = ring_word(ticket, RING_OPEN);
    bool won = atomic_compare_exchange_strong(shared, &word, ring_word(ticket, RING_WITHDRAWN));
    unsigned ring_index = end_offer(state, ticket, word);
    return won ? RING_WITHDRAWN : ring_index;
}

void *ring_collect(struct ring *ring, unsigned lane, unsigned *ring_index)
{
    struct ring_lane_state *state = &ring->lane_states[lane];

    for (uint64_t ticket = state->oldest; ticket < state->next; ticket++) {
        void *item = state->items[ticket % RING_ENTRIES];
        uint64_t word = ring->memory->lanes[lane].words[ticket % RING_ENTRIES];
        if (item && word != ring_word(ticket, RING_OPEN)) {
            *ring_index = end_offer(state, ticket, word);
            return item;
        }
        if (item && ticket >= state->in_order_from)
            break;
    }
    return NULL;
}

void ring_open_consumer(struct ring *ring, unsigned ring_index)
{
    assert(ring_index < RING_CONSUMERS_MAX);
    struct consumer_status *status = ring_status(ring, ring_index);

    status->state = RING_BUSY;
    status->running = 0;
    status->is_closed = false;
    if (ring->memory->status_count <= ring_index)
        ring->memory->status_count = ring_index + 1;
}

void ring_close_consumer(struct ring *ring, unsigned ring_index)
{
    ring_status(ring, ring_index)->is_closed = true;
}
