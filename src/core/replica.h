/* One replica's process, taken through the states of policy/planner/plan.h.
 *
 * It is starting from when it is ordered from its template until its constructor has returned. To
 * leave, it claims nothing more and finishes what it has; see drain.h. It frees itself once its
 * process has gone and its seat is empty, having first given up its requests.
 *
 * With `replicas_per_process`, what users call its replicas are its consumers; see consumer.h. */
#pragma once

#include "core/activity.h"
#include "core/consumer.h"
#include "core/drain.h"

#include <inttypes.h>

/* How messages name one. */
#define REPLICA_NAME "%s replica %" PRIu64
#define REPLICA_NAME_ARGS(replica) (replica)->deployment->label, (replica)->number

struct replica {
    uv_timer_t timer; /* For its state's deadline. */
    struct deployment *deployment;
    struct list link;
    struct plan_replica *planned;
    enum plan_state state; /* The plan's, once we have acted on it. */
    uint32_t consumer_count;
    uint64_t since_ns;
    uint64_t number; /* Its first consumer's. */
    struct list consumers;

    struct template_order order;
    struct process *process; /* NULL until the order is filled, and after it has exited. */
    char *error;             /* What it said before it exited. */
    bool ran_out_of_gpu_memory;

    struct list requests;
    uint64_t answered, used_ns; /* Over all of its consumers. */
    struct leaving leaving;
    bool holds_stop; /* It is starting, and a server that stops lets it finish that. */

    struct cancelled_call *cancelled; /* See hang.h. */
    size_t cancelled_count;
    bool awaits_admission; /* Its places are closed until there is memory for it to grow. */
    bool is_scanned;
    uint64_t anonymous_bytes;
    uint64_t shared_bytes; /* Resident, and not its own. */
    uint64_t loaded_shmem_bytes;

    unsigned config_version;       /* Its deployment's, when it was last given the settings. */
    uint32_t configuring_count; /* Consumers that have yet to answer to them. */
    uint64_t configuring_ns;    /* Since when. */
    bool is_out_of_date;        /* It was not awake when they changed, so its places stay closed. */

    bool is_tenant, is_measuring, has_rested, has_told_of_turn;
    struct gpu_client gpu;
    uint64_t gpu_peak_bytes;
    struct activity activity;
    uint64_t cpu_ns, core_wait_ns; /* As metering.c last read them; 0 until it has been awake. */
};

void replica_start(struct deployment *deployment, struct plan_replica *planned);

/* The two steps of a start that can be delayed: once there is host memory for its constructor, it
 * asks for its turn on its GPUs; once it has that, its process is ordered. */
void replica_load(struct replica *replica);
void replica_order(struct replica *replica);

/* Lets one that was held take requests. */
void replica_admit(struct replica *replica);

/* Has it leave. One that `is_unfit` may have its work cut short if it is in the way. */
void replica_stop(struct replica *replica, bool is_unfit);

/* Stops one that is no longer fit to serve. `why` completes "the replica ...". */
void replica_retire(struct replica *replica, const char *why);

/* Kills it with no more ado. It must have no requests. */
void replica_free(struct replica *replica);

/* Takes on the state that the plan has for it. */
void replica_follow_plan(struct replica *replica);

/* Passes its figures to the plan, if they are complete. */
void replica_note_measured(struct replica *replica);

uint32_t replica_running(const struct replica *replica);

/* What comes over a consumer's socket. */
void replica_hear_control(struct consumer *consumer, const char *op, json_t *message);
void replica_hear_frame(struct consumer *consumer, const struct wire_frame *frame);

static inline enum plan_state replica_plan_state(const struct replica *replica)
{
    return replica->state;
}

static inline bool replica_is_awake(const struct replica *replica)
{
    return PLAN_AWAKE == replica->state;
}

/* Whether its event loop should be turning, with its GPU at hand. */
static inline bool replica_is_serving(const struct replica *replica)
{
    return replica->state == PLAN_AWAKE || (replica->state == PLAN_PARKING && !replica->has_rested);
}

static inline struct consumer *replica_first_consumer(const struct replica *replica)
{
    return CONTAINER_OF(replica->consumers.next, struct consumer, link);
}
