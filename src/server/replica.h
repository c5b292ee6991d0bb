/* One replica's life, as the core sees it.
 *
 *   STARTING ─▶ AWAKE ─▶ DRAINING ─▶ gone, as it may be from any state
 *
 * It is starting from when it is ordered from its template until its constructor has returned. A
 * draining replica claims nothing more, finishes what it has, and exits, or is killed at its
 * deadline. It frees itself once its process has gone, having first given up its requests. */
#pragma once

#include "server/deployment.h"

enum { REPLICA_FAILED_CHECKS_MAX = 3 };

enum replica_state { REPLICA_STARTING, REPLICA_AWAKE, REPLICA_DRAINING };

struct replica {
    uv_timer_t timer; /* For a health check while awake, and for the deadline while draining. */
    struct deployment *deployment;
    struct list link;
    enum replica_state state;
    uint64_t number;
    unsigned place;

    struct template_order order;
    struct process *process; /* NULL until the order is filled. */
    char *error;             /* What it said before it exited. */

    struct list requests;
    uint64_t answered;
    uint64_t since_ns; /* In its present state. */
    uint64_t used_ns, woken_ns;
    unsigned failed_checks;
    bool check_is_late;
};

void replica_start(struct deployment *deployment);
void replica_drain(struct replica *replica, uint64_t deadline_ns);

/* Kills it with no more ado. It must have no requests. */
void replica_free(struct replica *replica);

void replica_send(struct replica *replica, enum wire_type type, uint64_t id, struct bytes payload);
const char *replica_state_name(enum replica_state state);
