/* What pulls requests in a replica's process: an event loop, with a place in the ring and a socket.
 *
 * A process has one consumer unless `replicas_per_process` is set, and to users each consumer is a
 * replica. What is the process's stays with `struct replica`: its state, its seat, its memory and
 * its fate. The first consumer talks over the process's own socket. An order for the process goes
 * to every consumer, and any may speak for it. */
#pragma once

#include "core/deployment.h"
#include "policy/queue/affinity.h"

struct consumer {
    uv_timer_t timer; /* For a health check. */
    struct replica *replica;
    struct list link;
    uint64_t number;
    unsigned ring_index; /* It is this consumer's while `places` says so. */
    struct consumer_status *status;

    struct channel *channel; /* NULL while there is no process. */
    struct channel own_channel;

    uint32_t request_count; /* Those of its replica's `requests` that it claimed. */
    uint64_t answered;
    uint64_t used_ns, notified_ns;
    uint64_t probed_ns; /* For hang.c; 0 once it has said anything since. */
    bool has_rested;
    struct affinity_cache held;

    uint64_t checked_ns; /* When its last health check ended. */
    unsigned failed_checks, missed_checks;
    bool has_checks, check_is_late;
    unsigned open_handles;
};

/* Declares `item`. */
#define CONSUMERS_EACH(item, replica) LIST_EACH (item, &(replica)->consumers, struct consumer, link)

uint32_t consumer_running(const struct consumer *consumer);
void consumer_send(struct consumer *consumer, enum wire_type type, uint64_t id,
                   struct bytes payload);

/* Gives a new replica its consumers, with closed places. Returns false if the ring has too few. */
bool consumers_add(struct replica *replica);
void consumers_free(struct replica *replica);

/* Tells the new process what to serve. If it cannot be told, it is killed. */
void consumers_introduce(struct replica *replica);

/* The process has exited: delivers what its consumers had still to say. */
void consumers_hear_out(struct replica *replica);

/* Has them all look at the ring. */
void consumers_notify(struct replica *replica);

/* Takes `message`. */
void consumers_send_control(struct replica *replica, json_t *message);

/* Lets them claim requests, or nothing more; or gives their places back for good. */
void consumers_open(struct replica *replica);
void consumers_reopen(struct replica *replica); /* Keeps the count of what each is running. */
void consumers_close(struct replica *replica);
void consumers_give_up_places(struct replica *replica);

/* Returns whether it was the last of its process to rest. */
bool consumer_note_rested(struct consumer *consumer);
