/* Pulls requests from the ring, each only when this replica can start it.
 *
 * A free slot is not enough, since an `async` handler may block for seconds. With nothing running,
 * the consumer claims at once. Otherwise it waits until the event loop has nothing ready to run, that
 * is, until every request has really suspended. It learns this by standing in for the loop's
 * call_soon(): it takes a turn on the loop, and the loop is quiet if nothing was scheduled between
 * the asking and the turn.
 *
 * Each replica has one consumer, which only its event loop's thread uses, and which lasts until the
 * process exits. If the core goes, the process exits. */
#pragma once

#include "exchange.h"

#include "policy/queue/queue.h"
#include "wire/ring_claim.h"

struct consumer {
    PyObject_HEAD
    PyObject *loop, *call_soon, *take_turn, *scope;
    PyObject *on_request, *on_gone, *on_control;
    PyObject *exchanges; /* By id. */

    int wire_fd;
    struct ring_consumer ring;
    uint32_t slots[QUEUE_LANES_MAX], taken_slots[QUEUE_LANES_MAX];
    uint32_t holds[QUEUE_LANES_MAX]; /* Batchers that want no more from that lane for now. */
    uint32_t running;
    unsigned long long claims_max; /* For the whole process; 0 for no limit. */
    bool is_alone;                 /* The request that is running must stay so. */
    bool was_notified;                /* Since the last claim. */

    struct claim fetching; /* Its id is 0 unless a request is on its way over the socket. */
    struct buffer input;
    int passed_fd;
    uint64_t glanced_ns;

    PyObject *on_quiet; /* A list of callbacks, or NULL. */
    bool awaits_turn, loop_was_busy;
    unsigned busy_turns;
    uint64_t busy_since_ns;

    struct ring_entry entry; /* The last that it claimed. */
};

extern PyType_Spec puller_spec;

void puller_release(struct consumer *consumer, const struct exchange *exchange);

/* A request that was to run alone has become a stream, which may never end. */
void puller_allow_company(struct consumer *consumer);

/* Reads from the core now and then, for a stream that never lets the loop run. */
void puller_glance(struct consumer *consumer);

void puller_write(const struct consumer *consumer, struct bytes *parts, size_t count);
void puller_signal(const struct consumer *consumer, enum wire_type type, uint64_t id);
