/* Keeps a deployment's ring in step with its queue, and wakes replicas to pull from it.
 *
 * The core hears of a claim only by looking, so a request that the queue calls offered may already
 * be running. Collect before relying on the difference. */
#pragma once

#include "http/store.h"
#include "policy/queue/queue.h"
#include "wire/ring.h"

#include <uv.h>

struct deployment;
struct request;

struct dispatch {
    struct queue queue;
    struct ring ring;
    struct account *account;       /* What its clients hold. */
    struct account *probe_account; /* Probes that its replicas answer have this once that is full. */
    uv_timer_t timer; /* For the oldest request's timeout, for claims, and for slow wakes. */
    uint64_t timer_due_ns;
    bool is_paused; /* Nothing is offered. */

    /* Nor is anything offered while `bytes` is not 0; see dispatch_pace_replies(). */
    struct {
        const struct store *store;
        uint64_t bytes, until_ns;
        bool was_in_vain; /* There has been no room since. */
    } wait;
};

/* Returns 0 or a negative errno. */
int dispatch_init(struct deployment *deployment);

/* The caller closes the timer. */
void dispatch_fini(struct deployment *deployment);

/* Returns 0, or -ENOBUFS if the queue is full. */
int dispatch_add(struct request *request);

/* Takes a request out, from whatever state. Afterwards its `consumer` says who had claimed it. */
void dispatch_remove(struct request *request);

/* Marks as running whatever has been claimed. */
void dispatch_collect(struct deployment *deployment);

/* Takes back every open offer, so that a request can be put ahead of them. */
void dispatch_recall(struct deployment *deployment);

void dispatch_pause(struct deployment *deployment, bool is_paused);

/* A request's large reply has just been taken. If there is little room for more, the queue waits a
 * moment for clients to read, so that a burst is slowed down and its replies are not refused. */
void dispatch_pace_replies(struct request *request, uint64_t size);

/* Moves the waiting requests to a deployment with the same lanes, whatever its limit. */
void dispatch_hand_over(struct deployment *from, struct deployment *to);

/* Collects, refills the ring and wakes replicas. Linear in their number, if anything is on offer.
 */
void dispatch_flush(struct deployment *deployment);
