#include "policy/queue/affinity.h"

#include "check.h"

enum { REPLICAS = 3, KEYS_EACH = 2 };

struct scene {
    struct affinity_cache cache[REPLICAS];
    struct affinity_consumer consumers[REPLICAS];
    uint64_t now_ns;
};

static void set_up(struct scene *scene)
{
    *scene = (struct scene){0};
    for (unsigned i = 0; i < REPLICAS; i++)
        scene->consumers[i] = (struct affinity_consumer){&scene->cache[i], 1U << i, true};
}

static void assign(struct scene *scene, struct affinity_waiter *waiters, size_t count)
{
    struct affinity_consumers consumers = {scene->consumers, REPLICAS, KEYS_EACH};
    affinity_assign(waiters, count, consumers, ++scene->now_ns);
}

static uint64_t allowed(const struct affinity_waiter *waiter)
{
    return ~waiter->excluded & ((1U << REPLICAS) - 1);
}

static uint64_t ask(struct scene *scene, uint64_t key, uint64_t waited_ns)
{
    struct affinity_waiter waiter = {.key = key, .waited_ns = waited_ns};

    assign(scene, &waiter, 1);
    return allowed(&waiter);
}

static void new_keys_are_spread_and_then_stay(void **state)
{
    struct scene scene;

    (void)state;
    set_up(&scene);
    for (int round = 0; round < 3; round++)
        for (unsigned key = 0; key < REPLICAS * KEYS_EACH; key++)
            assert_int_equal(ask(&scene, key + 1, 0), 1U << key % REPLICAS);
}

static void a_replica_forgets_the_key_that_it_used_least_recently(void **state)
{
    struct affinity_cache cache = {0};
    static const uint64_t served[] = {1, 2, 1, 3};

    (void)state;
    for (size_t i = 0; i < COUNT_OF(served); i++)
        affinity_record(&cache, served[i], KEYS_EACH, i);
    assert_int_equal(cache.count, 2);
    assert_int_equal(cache.keys[0], 3);
    assert_int_equal(cache.keys[1], 1);
}

static void beyond_the_most_that_are_remembered_a_key_counts_as_new(void **state)
{
    struct scene scene;

    (void)state;
    set_up(&scene);
    for (uint64_t key = 1; key <= 257; key++)
        affinity_record(&scene.cache[0], key, AFFINITY_KEYS_MAX, 0);
    assert_int_equal(ask(&scene, 2, 0), 1U << 0);
    assert_int_equal(ask(&scene, 1, 0), 1U << 1);
}

static void affinity_gives_way_to_idle_consumers_and_later_to_busy_ones(void **state)
{
    struct scene scene;

    (void)state;
    set_up(&scene);
    affinity_record(&scene.cache[0], 7, KEYS_EACH, 0);
    scene.consumers[0].is_idle = scene.consumers[1].is_idle = false;
    assert_int_equal(ask(&scene, 7, AFFINITY_WAIT_IDLE_NS - 1), 1);
    assert_int_equal(ask(&scene, 7, AFFINITY_WAIT_IDLE_NS), 1 | 4);
    assert_int_equal(ask(&scene, 7, AFFINITY_WAIT_MAX_NS), 1 | 2 | 4);
}

static void a_hot_key_gives_way_sooner_and_takes_no_other_along(void **state)
{
    struct scene scene;
    struct affinity_waiter waiters[11];

    (void)state;
    set_up(&scene);
    affinity_record(&scene.cache[0], 7, KEYS_EACH, 0);
    affinity_record(&scene.cache[0], 8, KEYS_EACH, 0);
    scene.consumers[0].is_idle = false;
    for (size_t i = 0; i < COUNT_OF(waiters); i++)
        waiters[i] = (struct affinity_waiter){i == 5 ? 8 : 7, AFFINITY_WAIT_IDLE_NS / 10, 0};
    assign(&scene, waiters, COUNT_OF(waiters));
    for (size_t i = 0; i < COUNT_OF(waiters); i++)
        assert_int_equal(allowed(&waiters[i]), i == 5 ? 1 : 1 | 2 | 4);
}

static void someone_may_take_each_and_none_waits_long_beside_an_idle_replica(void **state)
{
    struct scene scene;

    (void)state;
    set_up(&scene);
    for (int round = 0; round < 5000; round++) {
        struct affinity_waiter waiters[8];
        size_t count = check_below(COUNT_OF(waiters)) + 1;
        uint64_t idle = 0;

        affinity_record(&scene.cache[check_below(REPLICAS)], check_below(9), KEYS_EACH,
                        scene.now_ns);
        for (unsigned i = 0; i < REPLICAS; i++) {
            scene.consumers[i].is_idle = check_one_in(2);
            idle |= (uint64_t)scene.consumers[i].is_idle << i;
        }
        for (size_t i = 0; i < count; i++)
            waiters[i] = (struct affinity_waiter){check_below(9), MS(check_below(300)), UINT64_MAX};
        assign(&scene, waiters, count);
        for (size_t i = 0; i < count; i++) {
            assert_int_not_equal(allowed(&waiters[i]), 0);
            if (waiters[i].waited_ns >= AFFINITY_WAIT_IDLE_NS)
                assert_int_equal(allowed(&waiters[i]) & idle, idle);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(new_keys_are_spread_and_then_stay),
        cmocka_unit_test(a_replica_forgets_the_key_that_it_used_least_recently),
        cmocka_unit_test(beyond_the_most_that_are_remembered_a_key_counts_as_new),
        cmocka_unit_test(affinity_gives_way_to_idle_consumers_and_later_to_busy_ones),
        cmocka_unit_test(a_hot_key_gives_way_sooner_and_takes_no_other_along),
        SEEDED_TEST(someone_may_take_each_and_none_waits_long_beside_an_idle_replica),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
