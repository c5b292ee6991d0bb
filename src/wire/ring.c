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
    uint64_t in_order_from; /* No offer from this ticket on is steered, or can be passed. */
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
    *ring = (struct ring){memory, fd, lane_count, alloc_zeroed(lane_count, sizeof *ring->lane_states)};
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
    struct ring_lane_state *lane_states = &ring->lane_states[lane];
    struct ring_lane *shared = &ring->memory->lanes[lane];
    uint64_t ticket = lane_states->next++;
    struct ring_entry *entry = &shared->entries[ticket % RING_ENTRIES];
    size_t size = offer->head.size + offer->body.size;
    bool fetch = offer->fetch || size > RING_PAYLOAD_BYTES;

    entry->id = offer->id;
    entry->order = offer->order;
    atomic_store_explicit(&entry->excluded, offer->is_steered ? UINT64_MAX : 0,
                          memory_order_relaxed);
    entry->flags = (fetch ? RING_FETCH : 0) | (offer->alone ? RING_ALONE : 0);
    entry->size = fetch ? 0 : (uint32_t)size;
    if (!fetch) {
        memcpy(entry->payload, offer->head.data, offer->head.size);
        memcpy(entry->payload + offer->head.size, offer->body.data, offer->body.size);
    }
    lane_states->items[ticket % RING_ENTRIES] = offer->item;
    lane_states->offered++;
    if (offer->is_steered)
        lane_states->in_order_from = lane_states->next;
    atomic_store_explicit(&shared->words[ticket % RING_ENTRIES], ring_word(ticket, RING_OPEN),
                          memory_order_release);
    atomic_store_explicit(&shared->oldest, lane_states->oldest, memory_order_release);
    shared->next = lane_states->next;
    return ticket;
}

void ring_exclude(struct ring *ring, unsigned lane, uint64_t ticket, uint64_t excluded)
{
    ring->memory->lanes[lane].entries[ticket % RING_ENTRIES].excluded = excluded;
}

/* Returns the place in `word`; RING_CONSUMERS_MAX, which no replica has, if it makes no sense. */
static unsigned end_offer(struct ring_lane_state *lane_states, uint64_t ticket, uint64_t word)
{
    lane_states->items[ticket % RING_ENTRIES] = NULL;
    lane_states->offered--;
    while (lane_states->oldest < lane_states->next && !lane_states->items[lane_states->oldest % RING_ENTRIES])
        lane_states->oldest++;

    uint64_t ring_index = word - ring_word(ticket, 0);
    return ring_index < RING_CONSUMERS_MAX ? (unsigned)ring_index : RING_CONSUMERS_MAX;
}

unsigned ring_withdraw(struct ring *ring, unsigned lane, uint64_t ticket)
{
    struct ring_lane_state *lane_states = &ring->lane_states[lane];
    assert(ticket >= lane_states->oldest && ticket < lane_states->next && lane_states->items[ticket % RING_ENTRIES]);

    _Atomic uint64_t *shared = &ring->memory->lanes[lane].words[ticket % RING_ENTRIES];
    uint64_t word = ring_word(ticket, RING_OPEN);
    bool won = atomic_compare_exchange_strong(shared, &word, ring_word(ticket, RING_WITHDRAWN));
    unsigned ring_index = end_offer(lane_states, ticket, word);
    return won ? RING_WITHDRAWN : ring_index;
}

void *ring_collect(struct ring *ring, unsigned lane, unsigned *ring_index)
{
    struct ring_lane_state *lane_states = &ring->lane_states[lane];

    for (uint64_t ticket = lane_states->oldest; ticket < lane_states->next; ticket++) {
        void *item = lane_states->items[ticket % RING_ENTRIES];
        uint64_t word = ring->memory->lanes[lane].words[ticket % RING_ENTRIES];
        if (item && word != ring_word(ticket, RING_OPEN)) {
            *ring_index = end_offer(lane_states, ticket, word);
            return item;
        }
        if (item && ticket >= lane_states->in_order_from)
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
