#include "policy/queue/queue.h"

#include "base/units.h"
#include "check.h"

#include <errno.h>

enum { JOBS = 48, LANES = 3, SLOTS = 4, WAITING_MAX = 6 };

#define TIMEOUT_NS MS(200)

/* A queue, and beside it what should be true of each job, kept with no lists and no counters. */
struct sim {
    struct queue queue;
    uint64_t now_ns;
    struct job jobs[JOBS];
    struct fact {
        enum job_state state;
        unsigned lane;
        uint64_t arrived_ns; /* No two are equal. */
        unsigned repeats_left;
    } facts[JOBS];
};

enum { ANY_LANE = LANES };

#define IN(state) (1U << (state))
#define UNFINISHED (IN(JOB_WAITING) | IN(JOB_OFFERED) | IN(JOB_RUNNING))

struct census {
    unsigned count;
    struct job *oldest;
    uint64_t oldest_ns;
};

static struct census count_expected(struct sim *sim, unsigned lane, unsigned states)
{
    struct census census = {.oldest_ns = NEVER};

    for (size_t i = 0; i < JOBS; i++) {
        const struct fact *fact = &sim->facts[i];
        if (!(IN(fact->state) & states) || (lane != ANY_LANE && lane != fact->lane))
            continue;
        census.count++;
        if (fact->arrived_ns < census.oldest_ns)
            census = (struct census){census.count, &sim->jobs[i], fact->arrived_ns};
    }
    return census;
}

static struct fact *fact_of(struct sim *sim, const struct job *job)
{
    return &sim->facts[job - sim->jobs];
}

static void check_invariants(struct sim *sim)
{
    struct census all = count_expected(sim, ANY_LANE, UNFINISHED);
    unsigned running = count_expected(sim, ANY_LANE, IN(JOB_RUNNING)).count;

    for (size_t i = 0; i < JOBS; i++)
        assert_int_equal(sim->jobs[i].state, sim->facts[i].state);
    assert_int_equal(sim->queue.running, running);
    assert_int_equal(sim->queue.waiting, all.count - running);
    assert_ptr_equal(queue_oldest(&sim->queue), all.oldest);
    assert_int_equal(queue_deadline_ns(&sim->queue), units_after(all.oldest_ns, TIMEOUT_NS));
    for (unsigned lane = 0; lane < LANES; lane++) {
        assert_int_equal(queue_has_unoffered(&sim->queue, lane),
                         count_expected(sim, lane, IN(JOB_WAITING)).count > 0);
        assert_ptr_equal(queue_first_offered(&sim->queue, lane),
                         count_expected(sim, lane, IN(JOB_OFFERED)).oldest);
    }
}

static void arrive(struct sim *sim, struct job *job, unsigned lane)
{
    bool has_room = count_expected(sim, lane, UNFINISHED).count < SLOTS + WAITING_MAX;

    *job = (struct job){.lane = lane, .repeatable = check_one_in(2)};
    assert_int_equal(queue_push(&sim->queue, job, SLOTS, sim->now_ns), has_room ? 0 : -ENOBUFS);
    if (has_room)
        *fact_of(sim, job) = (struct fact){JOB_WAITING, lane, sim->now_ns, job->repeatable};
}

static void offer(struct sim *sim, unsigned lane)
{
    struct job *expected = count_expected(sim, lane, IN(JOB_WAITING)).oldest;

    assert_ptr_equal(queue_offer(&sim->queue, lane), expected);
    if (expected)
        fact_of(sim, expected)->state = JOB_OFFERED;
}

static struct job *claim(struct sim *sim, unsigned lane)
{
    struct job *job = queue_first_offered(&sim->queue, lane);

    if (job) {
        queue_start(&sim->queue, job);
        fact_of(sim, job)->state = JOB_RUNNING;
    }
    return job;
}

static void end(struct sim *sim, struct job *job)
{
    queue_remove(&sim->queue, job);
    fact_of(sim, job)->state = JOB_NEW;
}

static void lose_replica(struct sim *sim, struct job *job)
{
    struct fact *fact = fact_of(sim, job);

    for (struct job *last; (last = queue_last_offered(&sim->queue, job->lane));) {
        queue_recall(&sim->queue, last);
        fact_of(sim, last)->state = JOB_WAITING;
    }
    assert_int_equal(queue_repeat(&sim->queue, job), fact->repeats_left);
    if (fact->repeats_left)
        *fact = (struct fact){JOB_WAITING, fact->lane, fact->arrived_ns, 0};
    else
        end(sim, job);
}

static void take_a_step(struct sim *sim)
{
    struct job *job = &sim->jobs[check_below(JOBS)];
    unsigned lane = check_below(LANES), choice = check_below(8);

    sim->now_ns += 1 + check_below(MS(2));
    if (queue_deadline_ns(&sim->queue) <= sim->now_ns)
        end(sim, queue_oldest(&sim->queue));
    else if (choice < 2)
        offer(sim, lane);
    else if (choice == 2)
        claim(sim, lane);
    else if (job->state == JOB_NEW)
        arrive(sim, job, lane);
    else if (choice == 3)
        end(sim, job);
    else if (job->state == JOB_RUNNING)
        lose_replica(sim, job);
}

static void order_and_counts_survive_every_fault_and_then_it_drains(void **state)
{
    (void)state;
    for (int round = 0; round < 40; round++) {
        struct sim sim = {0};
        queue_init(&sim.queue, WAITING_MAX, TIMEOUT_NS);
        for (int step = 0; step < 1000; step++) {
            take_a_step(&sim);
            check_invariants(&sim);
        }

        for (unsigned turn = 0; turn < JOBS * LANES; turn++) {
            offer(&sim, turn % LANES);
            claim(&sim, turn % LANES);
            struct job *running = count_expected(&sim, ANY_LANE, IN(JOB_RUNNING)).oldest;
            if (running)
                end(&sim, running);
            check_invariants(&sim);
        }
        assert_null(queue_oldest(&sim.queue));
    }
}

static void with_no_room_to_wait_only_what_has_a_slot_is_taken(void **state)
{
    struct job first = {0}, second = {0}, in_other_lane = {.lane = 1};
    struct queue queue;

    (void)state;
    queue_init(&queue, 0, NEVER);
    assert_int_equal(queue_push(&queue, &first, 0, 0), -ENOBUFS);
    assert_int_equal(queue_push(&queue, &first, 1, 0), 0);
    assert_int_equal(queue_push(&queue, &second, 1, 0), -ENOBUFS);
    assert_int_equal(queue_push(&queue, &in_other_lane, 1, 0), 0);
}

static void no_limit_and_no_timeout_do_not_wrap_round(void **state)
{
    struct job job = {0};
    struct queue queue;

    (void)state;
    queue_init(&queue, QUEUE_UNLIMITED, NEVER);
    assert_int_equal(queue_push(&queue, &job, 1, SECONDS(1)), 0);
    assert_int_equal(queue_deadline_ns(&queue), NEVER);
}

static void a_job_with_no_timeout_leaves_the_deadline_to_the_next(void **state)
{
    struct job first = {0}, second = {0};
    struct queue queue;

    (void)state;
    queue_init(&queue, QUEUE_UNLIMITED, TIMEOUT_NS);
    assert_int_equal(queue_push(&queue, &first, 1, MS(1)), 0);
    assert_int_equal(queue_push(&queue, &second, 1, MS(2)), 0);
    queue_cancel_timeout(&first);
    assert_ptr_equal(queue_oldest(&queue), &first);
    assert_ptr_equal(queue_first_due(&queue), &second);
    assert_int_equal(queue_deadline_ns(&queue), MS(2) + TIMEOUT_NS);
    queue_remove(&queue, &second);
    assert_int_equal(queue_deadline_ns(&queue), NEVER);
    queue_remove(&queue, &first);
    assert_null(queue_oldest(&queue));
}

static void a_job_that_has_waited_elsewhere_keeps_its_deadline(void **state)
{
    struct queue queue;
    struct job young = {0}, old = {0};

    (void)state;
    queue_init(&queue, WAITING_MAX, TIMEOUT_NS);
    assert_int_equal(queue_push(&queue, &young, SLOTS, MS(5)), 0);
    assert_int_equal(queue_push(&queue, &old, SLOTS, MS(1)), 0);
    assert_ptr_equal(queue_oldest(&queue), &old);
    assert_int_equal(queue_deadline_ns(&queue), MS(1) + TIMEOUT_NS);
}

static void an_unstarted_job_is_put_back_first_in_line_but_not_for_ever(void **state)
{
    struct queue queue;
    struct job first = {0}, second = {0};

    (void)state;
    queue_init(&queue, WAITING_MAX, TIMEOUT_NS);
    assert_int_equal(queue_push(&queue, &first, SLOTS, MS(1)), 0);
    assert_int_equal(queue_push(&queue, &second, SLOTS, MS(2)), 0);
    for (unsigned deaths = 0; deaths <= QUEUE_PUT_BACKS_MAX; deaths++) {
        assert_ptr_equal(queue_offer(&queue, 0), &first);
        queue_start(&queue, &first);
        assert_int_equal(queue_put_back(&queue, &first), deaths < QUEUE_PUT_BACKS_MAX);
    }
    assert_false(first.repeated);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SEEDED_TEST(order_and_counts_survive_every_fault_and_then_it_drains),
        cmocka_unit_test(with_no_room_to_wait_only_what_has_a_slot_is_taken),
        cmocka_unit_test(no_limit_and_no_timeout_do_not_wrap_round),
        cmocka_unit_test(a_job_with_no_timeout_leaves_the_deadline_to_the_next),
        cmocka_unit_test(a_job_that_has_waited_elsewhere_keeps_its_deadline),
        cmocka_unit_test(an_unstarted_job_is_put_back_first_in_line_but_not_for_ever),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
