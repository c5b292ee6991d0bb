/* What is due to happen, soonest first. Pure.
 *
 * Events that are due together keep the order in which they were added, so a run can be replayed.
 * The caller owns the events. Zeroed means empty, and for an event, not on the events. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct sim_event {
    void (*happen)(struct sim_event *event); /* Yours. */
    uint64_t due_ns, order;
    size_t place; /* An index of the heap, which begins at 1; or 0. */
};

struct event_queue {
    struct sim_event **heap;
    size_t count, capacity;
    uint64_t added;
};

void event_queue_fini(struct event_queue *events);

/* Adds the event, or moves it. */
void event_queue_set(struct event_queue *events, struct sim_event *event, uint64_t due_ns);

/* It need not be on the events. */
void event_queue_cancel(struct event_queue *events, struct sim_event *event);

static inline struct sim_event *event_queue_first(const struct event_queue *events)
{
    return events->count ? events->heap[1] : NULL;
}
