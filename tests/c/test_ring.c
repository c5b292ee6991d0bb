#include "wire/ring.h"

#include "base/alloc.h"
#include "base/units.h"
#include "check.h"
#include "wire/ring_claim.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { LANES = 2, ALL_LANES = 3, REPLICAS = 3, OFFERS = 20000, PATIENCE_S = 60 };

/* What became of one offer, as each side saw it. */
struct offer {
    uint64_t ticket;
    unsigned endings, ring_index;
    _Atomic unsigned claims, consumer;
    _Atomic bool was_torn;
};

struct replica {
    struct ring_consumer consumer;
    struct world *world;
    pthread_t thread;
    sem_t notifications;
};

struct world {
    struct ring ring;
    struct replica replicas[REPLICAS];
    struct offer offers[OFFERS];
    sem_t claimed;
    _Atomic bool is_over;
};

static int set_up(void **state)
{
    struct world *world = *state = alloc_zeroed(1, sizeof *world);

    assert_int_equal(ring_init(&world->ring, LANES), 0);
    sem_init(&world->claimed, 0, 0);
    for (unsigned ring_index = 0; ring_index < REPLICAS; ring_index++) {
        struct replica *replica = &world->replicas[ring_index];
        replica->world = world;
        replica->consumer = (struct ring_consumer){world->ring.memory, ring_index, LANES};
        sem_init(&replica->notifications, 0, 0);
        ring_open_consumer(&world->ring, ring_index);
    }
    return check_seed(state);
}

static void stop_threads(struct world *world)
{
    if (atomic_exchange(&world->is_over, true))
        return;
    for (struct replica *each = world->replicas; each < world->replicas + REPLICAS; each++) {
        sem_post(&each->notifications);
        if (each->thread)
            pthread_join(each->thread, NULL);
    }
}

static int tear_down(void **state)
{
    struct world *world = *state;

    stop_threads(world);
    ring_fini(&world->ring);
    free(world);
    return 0;
}

/* The payload follows from the id, so that a replica can tell a torn copy. */
static struct bytes payload_for(uint64_t id, char *space)
{
    size_t size = id * 37 % RING_PAYLOAD_BYTES;
    return (struct bytes){memset(space, (char)id, size), size};
}

static void offer(struct world *world, unsigned lane, uint64_t id, bool alone)
{
    char space[RING_PAYLOAD_BYTES];
    struct ring_offer made = {.item = &world->offers[id],
                              .id = id,
                              .order = id,
                              .alone = alone,
                              .head = BYTES(""),
                              .body = payload_for(id, space)};
    world->offers[id].ticket = ring_offer(&world->ring, lane, &made);
}

static void record_ending(struct offer *offer, unsigned ring_index)
{
    offer->endings++;
    offer->ring_index = ring_index;
}

static void withdraw(struct world *world, unsigned lane, uint64_t id)
{
    struct offer *offer = &world->offers[id];
    if (!offer->endings)
        record_ending(offer, ring_withdraw(&world->ring, lane, offer->ticket));
}

static void collect(struct world *world, unsigned lane)
{
    unsigned ring_index;
    for (struct offer *offer; (offer = ring_collect(&world->ring, lane, &ring_index));)
        record_ending(offer, ring_index);
}

/* ---- One step at a time ---- */

enum { NOTHING = -1 };

static struct ring_outcome last_outcome;

static int claim(struct world *world, unsigned ring_index, struct ring_capacity capacity)
{
    struct ring_consumer *consumer = &world->replicas[ring_index].consumer;
    struct ring_entry entry;

    ring_status(&world->ring, ring_index)->running = capacity.running;
    last_outcome = ring_claim(consumer, capacity, &entry);
    return last_outcome.claimed ? (int)entry.id : NOTHING;
}

static const struct ring_capacity idle = {ALL_LANES}, busy = {ALL_LANES, .running = 1};

static void the_oldest_offer_in_a_lane_with_room_is_claimed(void **state)
{
    offer(*state, 1, 0, false);
    offer(*state, 0, 1, false);
    offer(*state, 1, 2, false);
    offer(*state, 0, 3, false);
    assert_int_equal(claim(*state, 0, idle), 0);
    assert_int_equal(last_outcome.lane, 1);
    assert_int_equal(claim(*state, 0, (struct ring_capacity){.lanes = 1 << 1}), 2);
    assert_int_equal(claim(*state, 0, (struct ring_capacity){.lanes = 1 << 1}), NOTHING);
    assert_int_equal(claim(*state, 0, idle), 1);
}

static void an_offer_with_affinity_waits_for_its_replica_and_holds_up_no_other(void **state)
{
    struct world *world = *state;
    struct ring_offer with_affinity = {
        .item = &world->offers[0], .has_affinity = true, .head = BYTES(""), .body = BYTES("")};
    uint64_t ticket = ring_offer(&world->ring, 0, &with_affinity);

    offer(world, 0, 1, false);
    ring_exclude(&world->ring, 0, ticket, ~ring_consumer_bit(2));
    assert_int_equal(claim(world, 0, idle), 1);
    collect(world, 0);
    assert_int_equal(world->offers[0].endings, 0);
    assert_int_equal(world->offers[1].endings, 1);
    assert_int_equal(claim(world, 1, idle), NOTHING);
    assert_int_equal(claim(world, 2, busy), 0);
}

static void a_busy_replica_leaves_one_offer_for_each_idle_one_unless_it_was_notified(void **state)
{
    assert_int_equal(claim(*state, 1, idle), NOTHING);
    offer(*state, 0, 0, false);
    assert_int_equal(claim(*state, 0, busy), NOTHING);
    offer(*state, 0, 1, false);
    assert_int_equal(claim(*state, 0, busy), 0);
    assert_int_equal(claim(*state, 0, busy), NOTHING);
    assert_int_equal(claim(*state, 0, (struct ring_capacity){ALL_LANES, 1, .was_notified = true}),
                     1);
}

static void an_offer_that_must_run_alone_holds_its_lane_for_an_idle_replica(void **state)
{
    offer(*state, 0, 0, true);
    offer(*state, 0, 1, false);
    assert_int_equal(claim(*state, 0, busy), NOTHING);
    assert_int_equal(claim(*state, 1, idle), 0);
    assert_true(last_outcome.must_notify_core);
}

static void a_closed_consumer_claims_nothing_and_nothing_is_left_for_it(void **state)
{
    struct world *world = *state;

    assert_int_equal(claim(world, 1, idle), NOTHING);
    ring_close_consumer(&world->ring, 1);
    offer(world, 0, 0, false);
    assert_int_equal(claim(world, 1, idle), NOTHING);
    assert_int_equal(claim(world, 0, busy), 0);
}

static void a_replica_that_empties_a_full_ring_asks_once_for_more(void **state)
{
    struct world *world = *state;

    for (unsigned id = 0; id < RING_ENTRIES; id++)
        offer(world, 0, id, false);
    assert_false(ring_has_room(&world->ring, 0));
    ring_set_has_more(&world->ring, 0, true);
    for (int id = 0; id < RING_ENTRIES; id++)
        assert_int_equal(claim(world, 0, idle), id);
    assert_int_equal(claim(world, 0, idle), NOTHING);
    assert_true(last_outcome.must_notify_core);
    assert_int_equal(claim(world, 0, idle), NOTHING);
    assert_false(last_outcome.must_notify_core);
}

static void a_payload_that_does_not_fit_must_be_fetched(void **state)
{
    static const char large[RING_PAYLOAD_BYTES];
    struct world *world = *state;
    struct ring_entry entry;

    for (size_t extra = 0; extra <= 1; extra++) {
        struct ring_offer made = {world, .head = {large, extra}, .body = BYTES_OF(large)};
        ring_offer(&world->ring, 0, &made);
        assert_true(ring_claim(&world->replicas[0].consumer, idle, &entry).claimed);
        assert_int_equal(entry.flags, extra ? RING_FETCH : 0);
        assert_int_equal(entry.size, extra ? 0 : sizeof large);
    }
}

static void a_replica_cannot_shrink_the_memory(void **state)
{
    assert_int_equal(ftruncate(((struct world *)*state)->ring.fd, 0), -1);
}

static struct world *interrupted;

static void offer_now(int number)
{
    (void)number;
    mprotect(interrupted->ring.memory, sizeof(struct ring_memory), PROT_READ | PROT_WRITE);
    offer(interrupted, 0, 7, false);
}

/* The core sees a busy consumer, and so does not notify it. A fault on the consumer's first write,
 * which is to its status, lets the core make its offer at just that moment. */
static void an_offer_made_as_a_replica_falls_asleep_is_not_missed(void **state)
{
    struct sigaction before;
    struct ring_entry entry;

    interrupted = *state;
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = offer_now}, &before);
    mprotect(interrupted->ring.memory, sizeof(struct ring_memory), PROT_READ);
    bool has_claimed = ring_claim(&interrupted->replicas[0].consumer, idle, &entry).claimed;
    sigaction(SIGSEGV, &before, NULL);
    assert_true(has_claimed);
    assert_int_equal(entry.id, 7);
}

static void scribble(struct world *world, unsigned lane)
{
    struct ring_lane *shared = &world->ring.memory->lanes[lane];
    uint64_t junk = (uint64_t)check_below(UINT32_MAX) << check_below(33);

    if (check_one_in(2))
        shared->words[check_below(RING_ENTRIES)] ^= check_one_in(2) ? junk : junk & 0xffff;
    else if (check_one_in(20))
        memset(shared, (int)check_below(256), offsetof(struct ring_lane, entries));
    else
        *(check_one_in(2) ? &shared->oldest : &shared->next) = junk;
    world->ring.memory->status_count = (uint32_t)junk;
}

static void whatever_is_written_over_the_memory_each_offer_ends_once(void **state)
{
    struct world *world = *state;

    for (unsigned id = 0; id < OFFERS; id++) {
        for (unsigned old = id > 200 ? id - 200 : 0; old < id && !ring_has_room(&world->ring, 0);)
            withdraw(world, 0, old++);
        offer(world, 0, id, false);
        scribble(world, 0);
        if (check_one_in(2))
            claim(world, 0, check_one_in(2) ? idle : busy);
        if (check_one_in(2))
            collect(world, 0);
    }
    for (unsigned id = 0; id < OFFERS; id++) {
        withdraw(world, 0, id);
        assert_int_equal(world->offers[id].endings, 1);
        assert_true(world->offers[id].ring_index <= RING_CONSUMERS_MAX ||
                    world->offers[id].ring_index == RING_WITHDRAWN);
    }
    assert_int_equal(ring_offered(&world->ring, 0), 0);
}

/* ---- With threads for replicas ---- */

static void *consume(void *argument)
{
    struct replica *replica = argument;
    struct ring_entry entry;
    char space[RING_PAYLOAD_BYTES];

    while (!replica->world->is_over) {
        if (!ring_claim(&replica->consumer, idle, &entry).claimed) {
            sem_wait(&replica->notifications);
            continue;
        }
        struct offer *offer = &replica->world->offers[entry.id];
        offer->claims++;
        offer->consumer = replica->consumer.ring_index;
        offer->was_torn =
            !bytes_equal((struct bytes){entry.payload, entry.size}, payload_for(entry.id, space));
        sem_post(&replica->world->claimed);
    }
    return NULL;
}

static void start_threads(struct world *world, unsigned count)
{
    for (struct replica *each = world->replicas; each < world->replicas + count; each++)
        assert_int_equal(pthread_create(&each->thread, NULL, consume, each), 0);
}

static void notify_one(struct world *world)
{
    for (unsigned ring_index = 0; ring_index < REPLICAS; ring_index++) {
        if (ring_change_state(ring_status(&world->ring, ring_index), RING_ASLEEP, RING_NOTIFIED)) {
            sem_post(&world->replicas[ring_index].notifications);
            return;
        }
    }
}

static void each_offer_is_claimed_whole_or_withdrawn_exactly_once(void **state)
{
    struct world *world = *state;

    start_threads(world, REPLICAS);
    for (unsigned id = 0; id < OFFERS; id++) {
        unsigned lane = id % LANES, victim = id - check_below(units_min(id, 8) + 1);
        for (collect(world, lane); !ring_has_room(&world->ring, lane); collect(world, lane))
            sched_yield();
        offer(world, lane, id, false);
        notify_one(world);
        if (check_one_in(2))
            withdraw(world, victim % LANES, victim);
    }
    stop_threads(world);

    for (unsigned id = 0; id < OFFERS; id++) {
        const struct offer *offer = &world->offers[id];
        withdraw(world, id % LANES, id);
        assert_int_equal(offer->endings, 1);
        assert_in_range(offer->claims, 0, 1);
        assert_int_equal(offer->ring_index, offer->claims ? offer->consumer : RING_WITHDRAWN);
        assert_false(offer->was_torn);
    }
}

/* Spinning first brings the next offer close to when the replica is going to sleep. */
static void wait_for_claim(struct world *world)
{
    for (int i = 0; i < 2000; i++)
        if (!sem_trywait(&world->claimed))
            return;
    struct timespec deadline = {.tv_sec = time(NULL) + PATIENCE_S};
    assert_int_equal(sem_timedwait(&world->claimed, &deadline), 0);
}

static void no_notification_is_lost(void **state)
{
    struct world *world = *state;

    start_threads(world, 1);
    for (unsigned id = 0; id < OFFERS; id++) {
        offer(world, 0, id % 4, false);
        notify_one(world);
        wait_for_claim(world);
        collect(world, 0);
    }
}

#define RING_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        RING_TEST(the_oldest_offer_in_a_lane_with_room_is_claimed),
        RING_TEST(an_offer_with_affinity_waits_for_its_replica_and_holds_up_no_other),
        RING_TEST(a_busy_replica_leaves_one_offer_for_each_idle_one_unless_it_was_notified),
        RING_TEST(an_offer_that_must_run_alone_holds_its_lane_for_an_idle_replica),
        RING_TEST(a_closed_consumer_claims_nothing_and_nothing_is_left_for_it),
        RING_TEST(a_replica_that_empties_a_full_ring_asks_once_for_more),
        RING_TEST(a_payload_that_does_not_fit_must_be_fetched),
        RING_TEST(a_replica_cannot_shrink_the_memory),
        RING_TEST(an_offer_made_as_a_replica_falls_asleep_is_not_missed),
        RING_TEST(whatever_is_written_over_the_memory_each_offer_ends_once),
        RING_TEST(each_offer_is_claimed_whole_or_withdrawn_exactly_once),
        RING_TEST(no_notification_is_lost),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
