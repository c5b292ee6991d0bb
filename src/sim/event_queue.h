/* The simulator's future events, soonest first. Pure.
 *
 * Events that are due together keep the order in which they were added, so a run can be replayed.
 * The caller owns the events. A zeroed queue is empty, and a zeroed event is not queued. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct sim_event {
    void (*callback)(struct sim_event *event); /* The caller sets this. */
    uint64_t due_ns, sequence;
    size_t index; /* The index in the heap, from 1; or 0 if the event is not queued. */
};

struct event_queue {
    struct sim_event **heap;
    size_t count, capacity;
    uint64_t added;
};

void event_queue_fini(struct event_queue *queue);

/* Adds the event, or moves it. */
void event_queue_set(struct event_queue *queue, struct sim_event *event, uint64_t due_ns);

/* Removes the event, if it is queued. */
void event_queue_cancel(struct event_queue *queue, struct sim_event *event);

static inline struct sim_event *event_queue_first(const struct event_queue *queue)
{
    return queue->count ? queue->heap[1] : NULL;
}
