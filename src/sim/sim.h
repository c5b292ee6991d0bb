/* A machine that exists only as events, run by the real planner. Pure.
 *
 * It stands where the server does. It tells the plan what the server would, plans when the server
 * would, and carries out the actions in the times that each model gives. It also keeps the truth
 * that the planner must find out: a constructor or a wake fails if its bytes do not fit.
 *
 * A step is one event, or one call here that changes something, and all that follows from it at the
 * same instant. The sim owns its deployments, replicas and requests. */
#pragma once

#include "policy/planner/planner.h"
#include "sim/event_queue.h"

enum { SIM_CALLS_MAX = 4 };

/* What a deployment declares, and what its replicas are really like. */
struct sim_model {
    struct plan_resources resources;
    uint32_t slots;     /* Requests at a time, none of which slows another. */
    uint64_t gpu_bytes; /* On each of its GPUs. */
    uint64_t host_bytes;
    uint64_t load_ns, park_ns, wake_ns, stop_ns;
    uint64_t measure_ns; /* How long a new replica serves before its memory is known. */
};

struct sim_call {
    struct sim_deployment *callee;
    struct plan_call *planned; /* NULL until a call that was not declared is first made. */
};

struct sim_deployment {
    struct sim *sim;
    struct plan_deployment *planned; /* Whose `owner` this is. */
    size_t index;                    /* In the order of adding. */
    struct sim_model model;
    struct sim_call calls[SIM_CALLS_MAX];
    unsigned call_count;
    struct list queue;
    uint32_t waiting, running;
};

/* What a replica holds. While it parks or wakes, its device memory is on the host as well. */
enum { SIM_PROCESS = 1, SIM_SEAT = 2, SIM_ON_DEVICE = 4, SIM_ON_HOST = 8 };

struct sim_replica {
    struct sim_deployment *deployment;
    struct plan_replica *planned; /* Whose `owner` this is, and which has its state. */
    struct list requests;
    struct sim_event changed; /* The end of its load, park, wake or stop. */
    struct sim_event measured;
    uint64_t began_ns;
    bool is_doomed; /* That change will fail. */
    bool has_answered;
    uint64_t gpu_mask; /* As it was started. */
    unsigned holds;
};

/* It makes each of its deployment's calls in turn, and then runs for `run_ns`, as they do. */
struct sim_request {
    struct sim_deployment *deployment;
    struct sim_replica *replica; /* NULL while it waits. */
    struct list link;
    uint64_t arrived_ns, started_ns, run_ns;
    bool is_stream; /* Its reply begins as it starts. */
    struct sim_event ran;

    unsigned calls_made;
    struct sim_request *parent, *child; /* The parent is NULL once it has been lost. */
    struct plan_call *call;             /* That made it, or NULL. */
};

enum sim_ending {
    SIM_ANSWERED,
    SIM_REFUSED, /* It, or a call that it made. */
    SIM_LOST,    /* With its replica, or that of a call. */
};

/* Any may be NULL. None may call the functions below. */
struct sim_hooks {
    /* Runs in place of planner_run(), after every step, to compare another scheduler with it. */
    void (*schedule)(struct sim *sim, struct plan_actions *actions);
    /* Asked as a load, park or wake begins. It may change how long that takes. */
    bool (*will_fail)(struct sim_replica *replica, uint64_t *takes_ns);
    /* Before the actions are carried out. */
    void (*on_plan)(struct sim *sim, const struct plan_actions *actions);
    void (*on_end)(struct sim_request *request, enum sim_ending ending);
    void (*on_step)(struct sim *sim);
};

struct sim {
    struct plan plan; /* Describe the machine in it. Call sim_replan() after a later change. */
    struct sim_hooks hooks;
    uint64_t now_ns;
    size_t unfinished; /* Requests. */

    /* What replicas really hold. */
    uint64_t host_bytes;
    uint64_t gpu_bytes[PLAN_GPUS_MAX];
    uint64_t seats[PLAN_GPUS_MAX];

    struct event_queue events;
    struct sim_event plan_due;
    struct plan_actions actions;
    bool must_plan;
};

void sim_init(struct sim *sim, struct sim_hooks hooks);
void sim_fini(struct sim *sim);

/* `name` is borrowed. Calls, declared or not, must not form a circle. */
struct sim_deployment *sim_add_deployment(struct sim *sim, const char *name,
                                          const struct sim_model *model);
void sim_add_call(struct sim_deployment *caller, struct sim_deployment *callee, bool is_declared);

/* Takes the next step, unless it is due after `until_ns`. */
bool sim_step(struct sim *sim, uint64_t until_ns);
void sim_run_until(struct sim *sim, uint64_t until_ns);

/* Each of these is a step. */
void sim_submit(struct sim_deployment *deployment, uint64_t run_ns);
void sim_submit_stream(struct sim_deployment *deployment, uint64_t run_ns);
void sim_crash(struct sim_replica *replica);
void sim_replan(struct sim *sim);

/* It begins or ends work of its own, which the planner learns at once. */
void sim_set_working(struct sim_replica *replica, bool has_background_work);

/* An awake replica runs out of GPU memory, and carries on. */
void sim_overflow(struct sim_replica *replica);
