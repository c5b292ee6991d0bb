/* The planner's picture of one machine. Pure: events and the time in, actions out.
 *
 * The server and `hotdesk simulate` both keep one. They tell it what happens with the plan_note
 * functions, and write the fields marked "yours". planner.h turns it into actions, and moves a
 * replica to the state that an action begins; a note ends that state.
 *
 *   start ─▶ STARTING ─▶ AWAKE ─park─▶ PARKING ─▶ PARKED ─wake─▶ WAKING ─▶ AWAKE
 *   stop, from any of them ─▶ STOPPING ─▶ gone
 *
 * A replica holds its seat in every state but PARKED, and in STOPPING unless it was parked. Parking
 * and stopping begin by letting its requests finish, and until then may be called off; see protection.h.
 * The plan owns its deployments and replicas. */
#pragma once

#include "base/list.h"
#include "policy/planner/backoff.h"
#include "policy/planner/demand.h"
#include "policy/planner/estimate.h"
#include "policy/planner/footprint.h"
#include "policy/planner/scaling_efficiency.h"

enum {
    PLAN_GPUS_MAX = 64,
    PLAN_WHOLE = 10000, /* The share that is one GPU. */
    /* For a deployment that declares no share. Only bytes limit it, yet it keeps off a GPU that
     * others have asked for in full. */
    PLAN_DEFAULT_SHARE = 100,
};

#define PLAN_MAX_WAIT_NS SECONDS(10)
#define PLAN_IDLE_NS SECONDS(2) /* A replica that has been unused for this long is idle. */

static inline uint64_t plan_mask_of_all(unsigned gpu_count)
{
    return gpu_count ? UINT64_MAX >> (PLAN_GPUS_MAX - gpu_count) : 0;
}

struct plan_gpu {
    /* Yours. */
    unsigned number; /* As people know it. */
    uint64_t total_bytes;
    uint64_t foreign_bytes; /* What other programs and the driver hold. */
    bool is_exclusive;      /* It takes one process at a time. */
    bool is_unresponsive;         /* The driver has no figures for it, so no replica comes to it. */

    bool has_overflowed; /* A replica on it ran out of memory, and no one has made way yet. */
};

/* What a deployment declares. */
struct plan_resources {
    struct scaling scaling;
    uint32_t gpus;      /* How many each replica sits on; 0 for a CPU deployment. */
    uint32_t share;     /* Of each of them. */
    bool has_default_share;      /* It declares no share, and has PLAN_DEFAULT_SHARE. */
    uint64_t gpu_bytes; /* On each of them, in place of what is measured; or 0. */
    double cpus;
    bool is_grouped; /* Each of its replicas here is a process of several, to the user. */
    uint64_t max_host_bytes, max_requests; /* After which a replica is replaced; or 0. */
    bool is_pinned;                        /* It never lends the seats of its `min_replicas`. */
    bool keeps_state;  /* A replica may be parked for another deployment, but never stopped. */
    bool cuts_streams; /* A replica that makes way has its streams cut at the drain timeout. */
};

enum plan_state {
    PLAN_STARTING,
    PLAN_AWAKE,
    PLAN_PARKING,
    PLAN_PARKED,
    PLAN_WAKING,
    PLAN_STOPPING,
    PLAN_STATES,
};

/* What the claims of one plan count on from a replica. */
enum plan_fate {
    FATE_UNDECIDED,
    FATE_STAYS, /* No later claim may have its room. */
    FATE_LOSES_SEAT,
    FATE_LOSES_ALL, /* Its host memory too. It is parked only if that proves not to be needed. */
};

struct plan_replica {
    /* Yours, to be brought up to date before each plan. */
    void *owner;
    uint64_t used_ns;    /* When its last request ended. The plan sets it too, as it wakes. */
    uint64_t oldest_ns;  /* When the oldest of those that it is running began. */
    uint64_t host_bytes; /* Its PSS, not counting device memory that was moved there. */
    struct footprint footprint;
    uint64_t streaming_since_ns; /* When its oldest open stream began. */
    uint64_t background_since_ns;   /* When it was first found at work since it was last quiet. */
    uint32_t running;            /* Requests, and its framework's own tasks. */
    bool is_streaming;           /* A reply has begun and not ended, or a WebSocket is open. */
    bool has_background_work;             /* It was found at work with no request. */

    struct plan_deployment *deployment;
    struct list link;
    uint64_t since_ns;
    uint64_t awake_ns; /* When it last started or woke. */
    uint64_t gpu_mask; /* A bit for each index of `plan->gpus`. */
    enum plan_state state;
    bool was_parked;  /* For STOPPING. */
    bool has_shared_gpu; /* It has shared a GPU since it started. */
    bool is_backfill;   /* It came into room that stood empty for another's claim. */
    bool awaits_room; /* For STARTING: its constructor may not run yet. See pressure.h. */

    /* For PARKING and STOPPING. Clear `may_reopen` as you tell the replica. */
    bool may_reopen;     /* It knows nothing yet, so the plan may call this off. */
    bool is_surplus;     /* It leaves for no other deployment. */
    bool ignores_background_work; /* Its work is not waited for. */
    bool is_recycling; /* It is past `max_requests` or `max_host_bytes`. It stays so if reopened. */

    /* For protection.c. */
    bool had_lasting_stream;
    uint64_t lasting_since_ns;
    uint64_t patience_ns; /* 0 until it has grown. */

    /* Within one plan. */
    enum plan_fate promise;
    bool is_chosen_to_wake; /* It is parked or parking, and a claim means to wake it. */
};

/* Why something is done, or not done. reason.h puts it into words. Each group is a range. */
enum plan_why {
    WHY_NOTHING,
    /* To start or wake. */
    WHY_FIRST_REQUEST,
    WHY_CALLED, /* By `other`. */
    WHY_MINIMUM,
    WHY_PAUSED_WORK,
    WHY_BACKLOG,
    WHY_SUSTAINED,
    /* To park or stop: for the sake of `other`, */
    WHY_IDLE,
    WHY_ABOVE_SHARE,
    WHY_LENT,
    WHY_TURN_OVER,
    WHY_CALLEE_MUST_GO,
    WHY_UPDATED,
    /* or of no one. */
    WHY_UNNEEDED,
    WHY_PARKED_TOO_LONG,
    WHY_HOST_MEMORY,
    WHY_OVERFLOW,
    WHY_REPLACED,
    WHY_CLOSED,
    /* To reopen. */
    WHY_STREAMING,
    WHY_AT_WORK,
    /* To wait. */
    WHY_LOADING,
    WHY_BACKING_OFF,
    WHY_UNMEASURED,
    WHY_WOULD_NOT_PAY,
    WHY_AT_MAXIMUM,
    WHY_NO_GAIN,
    WHY_NO_CORES,
    WHY_NO_SEAT,
    WHY_NO_HOST_MEMORY,
    WHY_MAKING_WAY,    /* `other` is leaving. */
    WHY_AWAITING_TURN, /* `other` is having its own. */
    WHY_AWAITING_CALLEE,
    WHY_AWAITING_UPDATE,
    /* To refuse. */
    WHY_NEVER_FITS,
    WHY_DEADLOCK,
};

struct plan_reason {
    enum plan_why why;
    const struct plan_deployment *other;
    enum plan_why lack;   /* For WHY_NEVER_FITS: a seat or host memory. */
    uint64_t parked_mask; /* For WHY_NO_SEAT: the GPUs that it is in line to wake on. */
};

/* Why a replica could not make way. See protection.h. */
enum plan_protection {
    PROTECTED_NOT,
    PROTECTED_STREAM,
    PROTECTED_HOST_MEMORY, /* It must be kept, and the room in question is on the host. */
    PROTECTED_UNPARKABLE,  /* It must be kept, and the driver cannot park it; */
    PROTECTED_NO_ROOM_TO_PARK,    /* or the host has no room to. */
};

/* A holder whose room a claim would have considered, but for its hold. */
struct plan_blocker {
    enum plan_protection hold;
    const struct plan_deployment *holder;
    bool is_stuck; /* It could not have left anyway. */
};

/* One deployment calls another. */
struct plan_call {
    struct plan_deployment *caller, *callee;
    struct list of_caller, of_callee;
    bool is_declared;
    uint32_t unanswered; /* Yours. */
};

struct plan_deployment {
    /* Yours. */
    void *owner;
    bool is_closed;   /* It will never have another request. */
    bool is_outgoing; /* An update replaces it, and may have its room first. */
    bool is_unloading; /* It is to have no replica for a while. */
    bool is_suspended; /* It claims no room. The plan sets this too, when it makes way for an update. */
    uint64_t park_not_before_ns; /* After a failure; may be NEVER. The plan clears it. */
    uint64_t gpu_hint;           /* A mask: where its first replica would start soonest. */
    struct backoff backoff;

    struct plan *plan;
    struct list link;
    const char *name; /* Borrowed. */
    struct plan_resources resources;
    struct list callees, callers;
    struct list replicas;
    uint32_t counts[PLAN_STATES];

    /* Measurements, each 0 until it is known. */
    bool is_measured;
    bool is_warm;                   /* Yours: a replica has been measured after real work. */
    uint64_t gpu_bytes, host_bytes; /* For one more replica. */
    struct estimate estimate;       /* Yours: it lets those two fall again. */
    uint64_t loading_extra_bytes;   /* Yours: what a constructor takes beyond what it keeps. */
    /* A constructor has run out with this much to itself. It counts until a replica has loaded and
     * the deployment is measured. */
    uint64_t failed_gpu_bytes;
    uint64_t overflow_gpu_bytes; /* A request ran out with less. The first figure is no lower. */
    uint64_t start_ns, park_ns, wake_ns;
    struct demand demand;
    struct scaling_efficiency gain;

    bool is_canary;          /* It is needed, requests or none, until a replica has started. */
    bool has_launched;         /* `initial_replicas` no longer counts. */
    uint64_t starved_since_ns; /* Since when it has been needed and had no replica, or NEVER. */
    uint64_t last_wait_ns;     /* The last such spell. */
    uint64_t unplaceable_since_ns;  /* Since when its first replica could fit nowhere. */
    uint64_t started_ns;       /* When it last started a replica. */
    uint32_t backlog; /* Of the requests that waited for its newest replica, those not yet ended. */
    uint64_t next_shrink_ns;
    struct plan_reason wait; /* Why it has fewer replicas than it wants, as of the last plan. */
    struct plan_blocker obstacle; /* What is behind that, if anything. */
    bool has_paused_work;          /* A replica was parked while it was at work. */
    bool is_immovable;              /* A replica can be neither parked nor stopped. */
    bool is_polled;               /* Plans are coming anyway for the sake of its requests. */
    bool is_next_victim; /* A claim can have its room as soon as it runs out of requests. */
    uint64_t logged_waits, logged_since_ns;

    /* Within one plan. */
    uint32_t assured;                /* Replicas that it has, or has room promised for. */
    uint32_t staying, staying_awake; /* Those that it has, whose room is promised to no one. */
    bool is_stuck; /* A running request awaits a call that no replica is there to answer. */
    uint64_t mark, upward_mark; /* The last walk to reach it: through callees; through callers. */
};

struct plan {
    /* Yours. */
    struct plan_gpu gpus[PLAN_GPUS_MAX];
    unsigned gpu_count;
    bool can_park;
    char no_parking_reason[200]; /* Why not, in words; empty while that is not yet known. */
    double cores;
    uint64_t host_budget_bytes;
    uint64_t host_overhead_bytes; /* What is not for replicas to have. */
    uint64_t max_wait_ns;

    struct list deployments;
    size_t deployment_count, replica_count;
    uint64_t marks;
    int64_t parking_bytes; /* What the host has to spare, but for swaps under way. */
    double come_ns;        /* How long replicas have lately taken to start or wake. */
};

/* It starts with no GPU, one core and no limit on memory. */
void plan_init(struct plan *plan);
void plan_fini(struct plan *plan);

struct plan_deployment *plan_add_deployment(struct plan *plan, const char *name,
                                            const struct plan_resources *resources, uint64_t now_ns);

/* It must have no replica. Linear. */
void plan_remove_deployment(struct plan_deployment *deployment);

/* For a new version: it starts with as many replicas as `before` has, and one at least, and until
 * it is measured is taken to be as large. `before` may be NULL. */
void plan_begin_canary(struct plan_deployment *deployment, const struct plan_deployment *before);

/* Takes from `needs` what does not change the size of a seat, and forgets past failures. */
void plan_reconfigure(struct plan_deployment *deployment, const struct plan_resources *resources);

/* Declared calls must not form a circle. Add one that was not declared when it is first made. */
struct plan_call *plan_add_call(struct plan_deployment *caller, struct plan_deployment *callee,
                                bool is_declared);

/* Call it whenever the counts may have changed; it is O(1). Returns whether to plan now. If not,
 * the time that the last plan gave still holds. */
bool plan_on_demand(struct plan_deployment *deployment, uint32_t waiting, uint32_t running,
                      uint64_t now_ns);
void plan_on_finished(struct plan_deployment *deployment, uint64_t run_ns);

/* Plan again after any of the rest. */

/* What one replica takes: on its fullest GPU, and on the host beyond what it shares. */
void plan_on_measured(struct plan_deployment *deployment, uint64_t gpu_bytes,
                        uint64_t host_bytes);

/* It has started or woken, or been parked, which took `took_ns` not counting any draining. */
void plan_on_awake(struct plan_replica *replica, uint64_t took_ns, uint64_t now_ns);
void plan_on_parked(struct plan_replica *replica, uint64_t took_ns, uint64_t now_ns);

/* It is awake again: its park or stop was called off or failed, or it has woken without saying so.
 */
void plan_on_reopened(struct plan_replica *replica, uint64_t now_ns);

/* It found no room to wake in, and is unharmed. */
void plan_on_still_parked(struct plan_replica *replica, uint64_t now_ns);

/* An awake replica is to be parked or stopped, unless that is called off. */
void plan_begin_drain(struct plan_replica *replica, enum plan_state state, uint64_t now_ns);

/* It is going although no plan said so: it has died, is unhealthy, or failed to park or wake. */
void plan_on_stopping(struct plan_replica *replica, uint64_t now_ns);

/* Its process has gone, and its device memory is free. This frees it. */
void plan_on_gone(struct plan_replica *replica);

/* It has run out of GPU memory, in its constructor or later. Returns false if it had all there is,
 * so that making room cannot help. */
bool plan_on_out_of_memory(struct plan_replica *replica);

/* Starting, awake or waking. */
uint32_t plan_present(const struct plan_deployment *deployment);
bool plan_is_present(const struct plan_replica *replica);

/* Present, parking or parked. */
uint32_t plan_kept(const struct plan_deployment *deployment);

bool plan_holds_seat(const struct plan_replica *replica);

/* The GPUs that are silent but not lost. A replica that left one could not come back. */
uint64_t plan_unresponsive_mask(const struct plan *plan);

/* Whether any replica of any deployment is starting. Linear. */
bool plan_is_anyone_starting(const struct plan *plan);

/* What parking a replica of it moves to the host. */
uint64_t plan_parked_bytes(const struct plan_deployment *deployment);

/* The device memory that it has in host memory, or is moving there or back. */
uint64_t plan_checkpoint_bytes(const struct plan_replica *replica);

/* What it is reckoned to take on the host: no less than any copy has come to, and its image. */
uint64_t plan_host_bytes(const struct plan_replica *replica);

/* What a replica of it is reckoned to take on that GPU. */
uint64_t plan_gpu_bytes(const struct plan_deployment *deployment, const struct plan_gpu *gpu);

/* Whether it has the replicas that it starts with, or all of them that there is room for. */
bool plan_is_stable(const struct plan_deployment *deployment);

/* Whether the last plan found no room that it could count on. */
bool plan_lacks_room(const struct plan_deployment *deployment);

/* For the planner. */
bool plan_wants_more(const struct plan_deployment *deployment);
bool plan_has_requests(const struct plan_deployment *deployment);
uint64_t plan_usable_bytes(const struct plan_gpu *gpu);

/* How many of its replicas never lend their room. */
uint32_t plan_pinned_count(const struct plan_deployment *deployment);

/* Whether `this` is the harder to seat, and so goes first where both must fit. */
bool plan_is_larger(const struct plan_deployment *this, const struct plan_deployment *that);

/* Whether it is a reason to wait that only another's leaving can end. */
bool plan_awaits_room(enum plan_why why);

/* How many it must have: `initial_replicas` counts too, until it has launched. */
uint32_t plan_minimum(const struct plan_deployment *deployment);

/* Whether it calls or is called. */
bool plan_has_calls(const struct plan_deployment *deployment);

/* Whether its GPU bytes are neither declared nor measured. */
bool plan_is_guess(const struct plan_deployment *deployment);

enum plan_busyness {
    BUSY_AT_ALL, /* With requests, and a replica that has them or will take them. */
    BUSY_RUNNING,
    BUSY_ON_A_SEAT, /* Running them, on a seat that could be lent or for a caller that is. */
};

/* BUSY_ON_A_SEAT follows each path up through running callers that hold no such seat. */
bool plan_is_busy(const struct plan_deployment *deployment, enum plan_busyness how);

/* A deployment that is declared to call it and is busy in that way, or NULL. */
struct plan_deployment *plan_busy_caller(const struct plan_deployment *callee,
                                         enum plan_busyness how);

/* Whether a declared caller, even by way of others, runs a request or may still claim one. */
bool plan_may_be_called(const struct plan_deployment *callee);

/* A deployment that awaits an answer from it, declared or not; or NULL. */
struct plan_deployment *plan_waiting_caller(const struct plan_deployment *callee);

/* For one that is held: whether a caller that must make way too awaits an answer from it,
 * even by way of others. */
bool plan_holds_up_caller(const struct plan_deployment *callee);

/* Whether a caller that has a replica leaving awaits an answer from it, likewise. */
bool plan_holds_up_leaver(const struct plan_deployment *callee);

struct plan_replica *plan_add_replica(struct plan_deployment *deployment, uint64_t gpu_mask,
                                      uint64_t now_ns);
void plan_enter(struct plan_replica *replica, enum plan_state state, uint64_t now_ns);
