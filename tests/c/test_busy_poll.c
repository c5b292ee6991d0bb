#include "policy/queue/busy_poll.h"

#include "check.h"

#define US(count) ((count) * UINT64_C(1000))
#define POLL_NS US(2)

struct loop {
    struct busy_poll poll;
    uint64_t now_ns, spun_ns;
};

/* The count changes to `unfinished`, and then nothing happens for `gap_ns`. */
static void pass(struct loop *loop, uint32_t unfinished, uint64_t gap_ns)
{
    uint64_t end_ns = loop->now_ns + gap_ns;

    while (loop->now_ns < end_ns && busy_poll_is_wanted(&loop->poll, unfinished, loop->now_ns)) {
        loop->now_ns += POLL_NS;
        loop->spun_ns += POLL_NS;
    }
    loop->now_ns = end_ns;
}

/* Returns for how long it polled. */
static uint64_t serve(struct loop *loop, unsigned requests, uint64_t run_ns, uint64_t think_ns)
{
    loop->spun_ns = 0;
    while (requests--) {
        pass(loop, 1, run_ns);
        pass(loop, 0, think_ns);
    }
    return loop->spun_ns;
}

static void a_fast_lone_client_never_finds_the_loop_asleep(void **state)
{
    struct loop loop = {0};

    (void)state;
    serve(&loop, BUSY_POLL_STREAK_MIN, US(60), US(40));
    assert_int_equal(serve(&loop, 1000, US(60), US(40)), MS(100));
}

static void the_loop_sleeps_once_the_lone_client_stops(void **state)
{
    struct loop loop = {0};

    (void)state;
    serve(&loop, 1000, US(60), US(40));
    assert_in_range(serve(&loop, 1, US(60), SECONDS(1)), US(60), US(60) + BUSY_POLL_NS + POLL_NS);
    assert_false(busy_poll_is_wanted(&loop.poll, 0, loop.now_ns));
}

static void a_slow_model_a_slow_client_and_many_clients_cost_nothing(void **state)
{
    struct loop loop = {0};

    (void)state;
    assert_int_equal(serve(&loop, 1000, MS(1), US(40)), 0);
    assert_int_equal(serve(&loop, 1000, US(60), MS(1)), 0);
    for (uint32_t i = 0; i < 3000; i++)
        pass(&loop, i % 3, US(10));
    assert_int_equal(loop.spun_ns, 0);
}

static void empty_polls_become_rare_and_resume_later(void **state)
{
    struct loop loop = {0};
    uint64_t spun_ns = 0;

    (void)state;
    for (int i = 0; i < 1000; i++) {
        spun_ns += serve(&loop, 10 + check_below(20), US(60), US(40));
        spun_ns += serve(&loop, 1, MS(3), US(40));
    }
    assert_in_range(spun_ns, 1, MS(10));
    serve(&loop, BUSY_POLL_STREAK_MIN << BUSY_POLL_DOUBLINGS_MAX, US(60), US(40));
    assert_int_equal(serve(&loop, 1000, US(60), US(40)), MS(100));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_fast_lone_client_never_finds_the_loop_asleep),
        cmocka_unit_test(the_loop_sleeps_once_the_lone_client_stops),
        cmocka_unit_test(a_slow_model_a_slow_client_and_many_clients_cost_nothing),
        SEEDED_TEST(empty_polls_become_rare_and_resume_later),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
