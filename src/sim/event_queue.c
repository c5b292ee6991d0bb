#include "sim/event_queue.h"

#include "base/alloc.h"

#include <stdbool.h>
#include <stdlib.h>

void event_queue_fini(struct event_queue *queue)
{
    free(queue->heap);
}

static bool precedes(const struct sim_event *a, const struct sim_event *b)
{
    return a->due_ns != b->due_ns ? a->due_ns < b->due_ns : a->sequence < b->sequence;
}

static void put(struct event_queue *queue, struct sim_event *event, size_t index)
{
    queue->heap[index] = event;
    event->index = index;
}

/* Moves the hole at `index` up or down to where `event` belongs, and fills it. */
static void sift(struct event_queue *queue, struct sim_event *event, size_t index)
{
    struct sim_event **heap = queue->heap;

    for (; index > 1 && precedes(event, heap[index / 2]); index /= 2)
        put(queue, heap[index / 2], index);
    for (size_t child; (child = 2 * index) <= queue->count; index = child) {
        child += child < queue->count && precedes(heap[child + 1], heap[child]);
        if (precedes(event, heap[child]))
            break;
        put(queue, heap[child], index);
    }
    put(queue, event, index);
}

void event_queue_set(struct event_queue *queue, struct sim_event *event, uint64_t due_ns)
{
    if (queue->count + 1 >= queue->capacity) {
        queue->capacity = 2 * queue->capacity + 16;
        queue->heap = alloc_resize(queue->heap, queue->capacity * sizeof *queue->heap);
    }
    event->due_ns = due_ns;
    event->sequence = queue->added++;
    sift(queue, event, event->index ? event->index : ++queue->count);
}

void event_queue_cancel(struct event_queue *queue, struct sim_event *event)
{
    if (!event->index)
        return;
    struct sim_event *last = queue->heap[queue->count--];
    if (last != event)
        sift(queue, last, event->index);
    event->index = 0;
}
