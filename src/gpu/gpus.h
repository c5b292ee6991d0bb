/* The machine's GPUs, and our replicas' use of them, as the driver tells it.
 *
 *   admit ─▶ take its turn ─▶ (it loads) ─▶ measure ─▶ park, wake, park, ... ─▶ release
 *
 * Driver calls can hang, so they run in helper processes that can be killed, and every operation
 * here ends by a deadline. While the driver is silent, operations go on by the last figures, and a
 * wake for which those show no room waits. No callback runs before the call that asked for it has
 * returned. A `struct gpus` must outlive the loop. */
#pragma once

#include "gpu/driver.h"
#include "gpu/gpu_load.h"
#include "policy/memory/gpu_accounting.h"
#include "policy/planner/plan.h"

struct gpu {
    unsigned number; /* CUDA's, with CUDA_DEVICE_ORDER=PCI_BUS_ID. As a rule, nvidia-smi's too. */
    char uuid[96], name[96];
    uint64_t total_bytes;
    uint64_t free_bytes;    /* 0 while it has a fault. */
    uint64_t foreign_bytes; /* In use, but by no client, as last known. */
    bool is_exclusive;
    char *fault;  /* Why the driver has no figures for it, if so. It is then "silent". */
    bool is_lost; /* It has fallen off its bus. */
    struct gpu_load load;

    struct gpu_accounting ledger; /* Private. */
};

struct gpu_client;

/* `error` is NULL, or says in a few words what went wrong. */
typedef void gpu_done(struct gpu_client *client, const char *error);

/* What a client's operation is waiting for. */
enum gpu_step {
    GPU_IDLE,
    GPU_AWAITING_TURN,
    GPU_MEASURING,
    GPU_INSPECTING, /* A sample, to see whether it can be parked. */
    GPU_CHECKPOINTING,
    GPU_VACATING,
    GPU_AWAITING_ROOM,
    GPU_RECOVERING, /* A sample, before a restore that needs no room. */
    GPU_RESTORING,
    GPU_RETURNING, /* A sample, to see it back. */
    GPU_RELEASING,
    GPU_ENDED, /* Only its callback is left. */
    GPU_RELEASED,
};

/* A replica's process, and any that it starts. The caller owns the memory. */
struct gpu_client {
    /* Yours, once it is admitted: when its last request ended, or NEVER while it is at work. If
     * this is NULL, it never is. */
    uint64_t (*worked_ns)(struct gpu_client *client);

    pid_t pid;
    uint64_t gpu_mask;         /* A bit for each index of `devices`. */
    uint64_t bytes;            /* On its fullest GPU, at the last sample in which it was there. */
    uint64_t loaded_bytes;     /* The same, once it had loaded. */
    bool is_measuring;         /* gpu_client_measure() has not called back. */
    bool is_measured;          /* `loaded_bytes` is known. */
    bool is_corrected;         /* Its park or release has set `bytes` to what it freed. See
                                  gpu_accounting.h. */
    bool is_transient_failure; /* Its operation failed for a reason that another's need not. */
    bool is_intact;            /* Its park or wake failed before the driver did anything to it. */
    bool has_waited_for_turn;  /* It has had to wait for another client to be measured. */
    bool has_no_context;       /* So its park moved nothing. */

    /* Private. */
    struct gpus *gpus;
    struct list link;
    struct gpu_account *accounts; /* One for each index of `devices`, open if in the mask. */
    enum gpu_step step;
    uint64_t first_sample, deadline_ns; /* The step heeds no earlier sample. */
    uint64_t turn_ends_ns;              /* Until when others may have to wait for it to load. */
    unsigned lock_tries;
    bool is_urgent, is_leaving;
    bool has_loaded; /* But its account awaits the sample that shows it. */
    gpu_done *done;
    char *error;
};

/* Private. See park_probe.h. */
struct park_probe {
    struct driver subject;
    struct gpu_client client;
    bool is_decided, is_running;
    unsigned attempts, failures;
    uint64_t not_before_ns;
};

struct gpus {
    bool is_known; /* The first look is over, and `count` is final. */
    unsigned count;
    struct gpu devices[PLAN_GPUS_MAX];    /* Those that an inherited CUDA_VISIBLE_DEVICES allows. */
    char *no_gpu_reason;                        /* Why there are none. */
    bool can_park;                        /* A test process has been parked and woken. */
    char *no_parking_reason;               /* Why not, once there is something to say. */
    bool is_by_pid;                       /* The driver has given a figure for a process of ours. */
    void (*on_sample)(struct gpus *gpus); /* May be NULL. */

    /* Private. */
    struct driver sampler, checkpointer;
    struct park_probe probe;
    struct list clients;
    uv_timer_t timer;
    uint64_t samples_wanted, samples_begun, samples_ended;
    uint64_t sample_promised; /* By gpus_sample(). */
    uint64_t sampled_ns;
    uint64_t begun_ns, begun_before_ns; /* When the last two samples began. */
    struct backoff backoff;             /* Paces samples while they fail. */
    bool is_failing;                    /* The last sample did. */
    bool has_news;                      /* An operation may be able to go on with no sample. */
    bool is_watched, is_closed;
    uint64_t faulty_since_ns, replaced_ns; /* While some GPU has a fault; and the sampler was. */
};

/* Starts the first look. Set `on_sample` afterwards, and check `is_known` before the loop sleeps.
 */
void gpus_init(struct gpus *gpus, struct processes *processes);

/* Forgets every client, and calls nothing back. */
void gpus_fini(struct gpus *gpus);

/* `loaded_bytes` points to those of a client like it, or is NULL if none has been measured.
 * Identify it once its pid is known. */
void gpu_client_register(struct gpus *gpus, struct gpu_client *client, uint64_t gpu_mask,
                         const uint64_t *loaded_bytes);
void gpu_client_set_pid(struct gpu_client *client, pid_t pid);

/* In place of gpu_client_request_turn(), for a process that is on its GPUs already. */
void gpu_client_take_over(struct gpu_client *client);

/* If it is waiting for its turn, it need no longer wait for other replicas. */
void gpu_client_expedite(struct gpu_client *client);

/* Its process has been told to end, so its memory may go before gpu_client_release() is called. */
void gpu_client_on_stopping(struct gpu_client *client);

/* Takes a sample that begins after this call, and then calls `on_sample`. If the driver fails or
 * hangs, the figures are the old ones. While there are clients, samples are also taken unasked,
 * about once a second. Returns its number, for gpus_have_sample(). */
uint64_t gpus_sample(struct gpus *gpus);

static inline bool gpus_have_sample(const struct gpus *gpus, uint64_t number)
{
    return gpus->samples_ended >= number;
}

/* From now on, they are taken unasked with no clients too. */
void gpus_monitor(struct gpus *gpus);

/* A client has one of these under way at a time, except that a release supersedes any other. */

/* Call it before the process touches a GPU. Returns true if it may now; or else calls `done`, with
 * no error, when it may. It waits for the probe of parking. Unless `is_by_pid`, an unmeasured
 * client loads alone on its GPUs, though none waits long for any one other. */
bool gpu_client_request_turn(struct gpu_client *client, gpu_done *done);

/* It has loaded, which ends its turn. Brings `bytes` and the devices' figures up to date, or fails
 * if the driver is silent. They then follow when it answers again. */
void gpu_client_measure(struct gpu_client *client, gpu_done *done);

/* Moves its device memory to the host, and succeeds once the driver says that the memory is free.
 * This needs `can_park`. After an error in this or in a wake, the process is to be recovered or
 * killed, unless it `is_intact`. */
void gpu_client_park(struct gpu_client *client, gpu_done *done);

/* Moves it back. One failed restore ruins a process, so this first makes sure of the room: by the
 * last figures, if the driver is silent. */
void gpu_client_wake(struct gpu_client *client, gpu_done *done);

/* Makes it run again after a failed park or wake, if the driver allows. Its seat must be its own.
 */
void gpu_client_recover(struct gpu_client *client, gpu_done *done);

/* Its process has exited. Once the driver says that its memory is free, or has taken too long to,
 * the client is forgotten, and `done` may free it. */
void gpu_client_release(struct gpu_client *client, gpu_done *done);

/* What it has now, on all its GPUs together: 0 before it is admitted, and while it is parked. */
uint64_t gpu_client_held_bytes(const struct gpu_client *client);
