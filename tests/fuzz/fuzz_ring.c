/* A script of the core's and replicas' steps, among which a broken replica writes anything
 * anywhere. The core gets each offer back exactly once regardless. Until the first such write, it
 * also learns the truth of who claimed what, and a claim's copy is whole. */
#include "fuzz.h"
#include "wire/ring.h"
#include "wire/ring_claim.h"

#include <stddef.h>

enum { LANES = 2, REPLICAS = 3, OFFERS_MAX = 1024 };

enum step { OFFER, WITHDRAW, COLLECT, CLAIM, EXCLUDE, SCRIBBLE, STEPS };

struct offered {
    unsigned lane, holder;
    uint64_t ticket;
    bool has_ended;
};

struct world {
    struct ring ring;
    struct offered offers[OFFERS_MAX]; /* By id. */
    size_t count, claims;
    bool is_corrupted;
};

static void offer(struct world *world, uint64_t choice)
{
    unsigned lane = choice % LANES;

    for (uint64_t left = choice & 0x80 ? RING_ENTRIES / 2 : 1; left; left--) {
        if (world->count == OFFERS_MAX || !ring_has_room(&world->ring, lane))
            return;
        uint64_t id = world->count++;
        struct ring_offer made = {.item = &world->offers[id],
                                  .id = id,
                                  .order = id,
                                  .alone = choice & 2,
                                  .has_affinity = choice & 4,
                                  .head = BYTES_OF(id),
                                  .body = BYTES("")};
        world->offers[id] =
            (struct offered){lane, RING_WITHDRAWN, ring_offer(&world->ring, lane, &made)};
    }
}

static void record_end(const struct world *world, struct offered *offered, unsigned ring_index)
{
    assert(!offered->has_ended &&
           (ring_index <= RING_CONSUMERS_MAX || ring_index == RING_WITHDRAWN));
    assert(world->is_corrupted || ring_index == offered->holder);
    offered->has_ended = true;
}

static void withdraw(struct world *world, struct offered *offered)
{
    if (!offered->has_ended)
        record_end(world, offered, ring_withdraw(&world->ring, offered->lane, offered->ticket));
}

static void collect(struct world *world, unsigned lane)
{
    unsigned ring_index;

    for (struct offered *offered; (offered = ring_collect(&world->ring, lane, &ring_index));) {
        assert(offered->lane == lane && ring_index != RING_WITHDRAWN);
        record_end(world, offered, ring_index);
    }
}

static void claim(struct world *world, uint64_t choice)
{
    static struct ring_entry entry;
    struct ring_consumer consumer = {world->ring.memory, (unsigned)(choice % REPLICAS), LANES};
    struct ring_capacity capacity = {choice >> 2 & 3, choice >> 4 & 1, choice >> 5 & 1};
    struct ring_outcome outcome = ring_claim(&consumer, capacity, &entry);

    if (!outcome.claimed)
        return;
    assert(capacity.lanes >> outcome.lane & 1 && entry.size <= RING_PAYLOAD_BYTES);
    if (world->is_corrupted)
        return;
    struct offered *offered = &world->offers[entry.id];
    assert(!offered->has_ended && offered->holder == RING_WITHDRAWN &&
           offered->lane == outcome.lane);
    assert(bytes_equal((struct bytes){entry.payload, entry.size}, BYTES_OF(entry.id)));
    offered->holder = consumer.ring_index;
    world->claims++;
}

/* Payloads are nearly all of the memory, and nothing here reads them, so it aims elsewhere. */
static void scribble(struct world *world, uint64_t choice, struct bytes *input)
{
    struct ring_memory *memory = world->ring.memory;
    struct ring_lane *lane = &memory->lanes[choice % LANES];
    uint64_t index = fuzz_take(input, 1) % RING_ENTRIES, value = fuzz_take(input, 8);
    struct ring_entry *entry = &lane->entries[index];
    struct consumer_status *status = &memory->statuses[index % REPLICAS];
    void *const words[] = {&memory->status_count, &status->state, &status->running,
                           &lane->oldest,         &lane->next,    &lane->has_more,
                           &lane->words[index],   &entry->id,     &entry->order,
                           &entry->excluded,      &entry->flags};

    memcpy(words[choice / LANES % (sizeof words / sizeof *words)], &value, sizeof value);
    world->is_corrupted = true;
}

static void take_step(struct world *world, struct bytes *input)
{
    enum step step = (enum step)(fuzz_take(input, 1) % STEPS);
    uint64_t choice = fuzz_take(input, 1);
    struct offered *recent =
        choice < world->count ? &world->offers[world->count - 1 - choice] : NULL;

    if (step == OFFER)
        offer(world, choice);
    else if (step == WITHDRAW && recent)
        withdraw(world, recent);
    else if (step == COLLECT)
        collect(world, choice % LANES);
    else if (step == CLAIM)
        claim(world, choice);
    else if (step == EXCLUDE && recent && !recent->has_ended)
        ring_exclude(&world->ring, recent->lane, recent->ticket, fuzz_take(input, 1));
    else if (step == SCRIBBLE)
        scribble(world, choice, input);
}

bool fuzz_one(struct bytes input)
{
    struct world world = {0};
    int error = ring_init(&world.ring, LANES);

    assert(!error);
    for (unsigned ring_index = 0; ring_index < REPLICAS; ring_index++)
        ring_open_consumer(&world.ring, ring_index);
    while (input.size)
        take_step(&world, &input);
    for (size_t id = 0; id < world.count; id++)
        withdraw(&world, &world.offers[id]);
    for (unsigned lane = 0; lane < LANES; lane++)
        assert(!ring_offered(&world.ring, lane) && ring_has_room(&world.ring, lane));
    ring_fini(&world.ring);
    return world.claims;
}
