#include "policy/queue/queue.h"

#include "base/units.h"

#include <assert.h>
#include <errno.h>

void queue_init(struct queue *queue, uint32_t waiting_max, uint64_t timeout_ns)
{
    *queue = (struct queue){.waiting_max = waiting_max, .timeout_ns = timeout_ns};
    list_init(&queue->by_age);
    list_init(&queue->by_deadline);
    for (unsigned lane = 0; lane < QUEUE_LANES_MAX; lane++) {
        list_init(&queue->lanes[lane].waiting);
        list_init(&queue->lanes[lane].offered);
    }
}

static uint32_t counts_as_waiting(enum job_state state)
{
    return state == JOB_WAITING || state == JOB_OFFERED;
}

/* Takes the job out of its lane's lists; the caller puts it where the new state belongs. */
static void enter(struct queue *queue, struct job *job, enum job_state state)
{
    queue->waiting += counts_as_waiting(state) - counts_as_waiting(job->state);
    queue->running += (uint32_t)((state == JOB_RUNNING) - (job->state == JOB_RUNNING));
    job->state = state;
    list_remove(&job->in_lane);
}

static void wait_again(struct queue *queue, struct job *job)
{
    struct list *waiting = &queue->lanes[job->lane].waiting, *at = waiting->next;

    enter(queue, job, JOB_WAITING);
    while (at != waiting && CONTAINER_OF(at, struct job, in_lane)->sequence < job->sequence)
        at = at->next;
    list_insert_before(at, &job->in_lane);
}

/* Inserts the job in arrival order, by its link at `offset`. O(1), unless from another queue. */
static void insert_by_age(struct list *head, struct job *job, size_t offset)
{
    struct list *at = head;

    while (at->previous != head &&
           ((struct job *)((char *)at->previous - offset))->arrived_ns > job->arrived_ns)
        at = at->previous;
    list_insert_before(at, (struct list *)((char *)job + offset));
}

int queue_push(struct queue *queue, struct job *job, uint64_t slots, uint64_t now_ns)
{
    assert(job->state == JOB_NEW && job->lane < QUEUE_LANES_MAX);
    struct queue_lane *lane = &queue->lanes[job->lane];

    if (lane->unfinished >= slots + queue->waiting_max)
        return -ENOBUFS;

    job->sequence = queue->arrivals++;
    job->arrived_ns = now_ns;
    list_init(&job->in_lane);
    enter(queue, job, JOB_WAITING);
    list_append(&lane->waiting, &job->in_lane);
    insert_by_age(&queue->by_age, job, offsetof(struct job, by_age));
    insert_by_age(&queue->by_deadline, job, offsetof(struct job, by_deadline));
    lane->unfinished++;
    return 0;
}

struct job *queue_offer(struct queue *queue, unsigned lane)
{
    struct job *job = LIST_FIRST(&queue->lanes[lane].waiting, struct job, in_lane);
    if (job) {
        enter(queue, job, JOB_OFFERED);
        list_append(&queue->lanes[lane].offered, &job->in_lane);
    }
    return job;
}

void queue_start(struct queue *queue, struct job *job)
{
    assert(job->state == JOB_OFFERED);
    enter(queue, job, JOB_RUNNING);
}

void queue_remove(struct queue *queue, struct job *job)
{
    assert(job->state != JOB_NEW);
    enter(queue, job, JOB_NEW);
    list_remove(&job->by_age);
    list_remove(&job->by_deadline);
    queue->lanes[job->lane].unfinished--;
}

struct job *queue_first_offered(const struct queue *queue, unsigned lane)
{
    return LIST_FIRST(&queue->lanes[lane].offered, struct job, in_lane);
}

struct job *queue_last_offered(const struct queue *queue, unsigned lane)
{
    const struct list *offered = &queue->lanes[lane].offered;
    return list_empty(offered) ? NULL : CONTAINER_OF(offered->previous, struct job, in_lane);
}

void queue_recall(struct queue *queue, struct job *job)
{
    assert(job->state == JOB_OFFERED);
    wait_again(queue, job);
}

bool queue_repeat(struct queue *queue, struct job *job)
{
    assert(job->state == JOB_RUNNING);
    if (!job->repeatable || job->repeated)
        return false;
    job->repeated = true;
    wait_again(queue, job);
    return true;
}

bool queue_put_back(struct queue *queue, struct job *job)
{
    assert(job->state == JOB_RUNNING);
    if (job->put_backs == QUEUE_PUT_BACKS_MAX)
        return false;
    job->put_backs++;
    wait_again(queue, job);
    return true;
}

bool queue_has_unoffered(const struct queue *queue, unsigned lane)
{
    return !list_empty(&queue->lanes[lane].waiting);
}

struct job *queue_oldest(const struct queue *queue)
{
    return LIST_FIRST(&queue->by_age, struct job, by_age);
}

void queue_cancel_timeout(struct job *job)
{
    assert(job->state != JOB_NEW);
    list_remove(&job->by_deadline);
}

struct job *queue_first_due(const struct queue *queue)
{
    return LIST_FIRST(&queue->by_deadline, struct job, by_deadline);
}

uint64_t queue_deadline_ns(const struct queue *queue)
{
    const struct job *first = queue_first_due(queue);
    return first ? units_after(first->arrived_ns, queue->timeout_ns) : NEVER;
}
