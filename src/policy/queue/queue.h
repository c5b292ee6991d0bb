/* One deployment's unfinished requests, and the order in which they start. Pure.
 *
 *   NEW ─push─▶ WAITING ─offer─▶ OFFERED ─start─▶ RUNNING
 *                  ▲                │ recall         │ repeat, at most once; put back
 *                  └────────────────┴────────────────┘
 *
 * queue_remove() ends a job in any state. An offered job is in its lane's ring, where any consumer
 * may claim it, and so still counts as waiting. Each lane is first in, first out, and a job that
 * waits again goes back to its position by arrival. The caller owns the jobs. */
#pragma once

#include "base/list.h"

#include <stdint.h>

enum { QUEUE_LANES_MAX = 16, QUEUE_PUT_BACKS_MAX = 8 };

#define QUEUE_UNLIMITED UINT32_MAX

enum job_state { JOB_NEW, JOB_WAITING, JOB_OFFERED, JOB_RUNNING };

/* One request in a queue. Zero the struct, then set `lane` and `repeatable`. */
struct job {
    unsigned lane;
    bool repeatable; /* The job may run again after a crash. Clear this once it has replied. */
    bool repeated;
    uint8_t put_backs;
    enum job_state state;
    uint64_t sequence; /* The position in the order of arrival. */
    uint64_t arrived_ns;
    struct list in_lane, by_age, by_deadline;
};

struct queue_lane {
    struct list waiting, offered;
    uint32_t unfinished;
};

struct queue {
    struct queue_lane lanes[QUEUE_LANES_MAX];
    struct list by_age, by_deadline; /* `by_deadline` omits jobs whose timeout was cancelled. */
    uint32_t waiting, running;
    uint32_t waiting_max;
    uint64_t timeout_ns; /* From arrival to the end of the reply; NEVER for none. */
    uint64_t arrivals;
};

void queue_init(struct queue *queue, uint32_t waiting_max, uint64_t timeout_ns);

/* Adds a job, and returns 0 or -ENOBUFS. `slots` is the total of all replicas for the job's lane.
 * Jobs that fit in those are about to start, so only the rest count against `waiting_max`. */
int queue_push(struct queue *queue, struct job *job, uint64_t slots, uint64_t now_ns);

/* Offers the lane's next job, or returns NULL. */
struct job *queue_offer(struct queue *queue, unsigned lane);

void queue_start(struct queue *queue, struct job *job);
void queue_remove(struct queue *queue, struct job *job);

/* The lane's first and last offered jobs, or NULL. Recalling the last is O(1). */
struct job *queue_first_offered(const struct queue *queue, unsigned lane);
struct job *queue_last_offered(const struct queue *queue, unsigned lane);
void queue_recall(struct queue *queue, struct job *job);

/* Requeues a running job whose replica died. Returns false if it may not run again. Recall the
 * lane's offers as well, or they stay ahead of it. Linear in the number of older waiting jobs. */
bool queue_repeat(struct queue *queue, struct job *job);

/* Requeues a job that a dead replica had claimed but not started, which is always safe. Returns
 * false once that has happened so often that the job itself must be the cause. */
bool queue_put_back(struct queue *queue, struct job *job);

bool queue_has_unoffered(const struct queue *queue, unsigned lane);

/* Returns the oldest unfinished job, or NULL. */
struct job *queue_oldest(const struct queue *queue);

void queue_cancel_timeout(struct job *job);

/* The next job to time out, or NULL; and when it will, or NEVER. */
struct job *queue_first_due(const struct queue *queue);
uint64_t queue_deadline_ns(const struct queue *queue);
