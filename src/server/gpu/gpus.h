/* The machine's GPUs, and our replicas' use of them, as the driver tells it.
 *
 * Driver calls can hang, so they run in helper processes that can be killed, and every operation
 * here ends by a deadline. No callback runs before the call that asked for it has returned. A
 * `struct gpus` must outlive the loop. */
#pragma once

#include "policy/ledger.h"
#include "policy/plan.h"
#include "server/gpu/driver.h"
#include "server/gpu/gpu_load.h"

struct gpu {
    unsigned number; /* As nvidia-smi shows it. */
    char uuid[96], name[96];
    uint64_t total_bytes, free_bytes;
    uint64_t foreign_bytes; /* In use, but by no tenant. */
    bool is_exclusive;
    char *fault;  /* Why the driver has no figures for it, if so. It then reads as full. */
    bool is_lost; /* It has fallen off its bus. */
    struct gpu_load load;

    struct ledger ledger; /* Private. */
};

struct gpu_tenant;

/* `error` is NULL, or says in a few words what went wrong. */
typedef void gpu_done(struct gpu_tenant *tenant, const char *error);

/* What a tenant's operation is waiting for. */
enum gpu_step {
    GPU_IDLE,
    GPU_MEASURING,
    GPU_INSPECTING, /* A sample, to see whether it can be parked. */
    GPU_CHECKPOINTING,
    GPU_VACATING,
    GPU_AWAITING_ROOM,
    GPU_RESTORING,
    GPU_RETURNING, /* A sample, to see it back. */
    GPU_RELEASING,
    GPU_ENDED, /* Only its callback is left. */
    GPU_RELEASED,
};

/* A replica's process, and any that it starts. The caller owns the memory. */
struct gpu_tenant {
    pid_t pid;
    uint64_t gpu_mask; /* A bit for each index of `devices`. */
    uint64_t bytes;    /* On its fullest GPU, at the last sample in which it was there. */
    bool is_guess; /* Those may be, or include, another process's. Vacating can set them right. */
    bool
        is_blameless; /* Its operation lacked room, samples or a helper, which another might not. */

    /* Private. */
    struct gpus *gpus;
    struct list link;
    struct ledger_account *accounts; /* One for each index of `devices`, open if in the mask. */
    enum gpu_step step;
    uint64_t first_sample, deadline_ns; /* The step heeds no earlier sample. */
    gpu_done *done;
    char *error;
};

struct gpus {
    bool is_known; /* The first look is over, and `count` is final. */
    unsigned count;
    struct gpu devices[PLAN_GPUS_MAX];    /* Those that an inherited CUDA_VISIBLE_DEVICES allows. */
    char *absence;                        /* Why there are none. */
    bool can_park;                        /* Until the driver says otherwise. */
    void (*on_sample)(struct gpus *gpus); /* May be NULL. */

    /* Private. */
    struct driver sampler, parker;
    struct list tenants;
    uv_timer_t timer;
    uint64_t samples_wanted, samples_begun, samples_ended;
    uint64_t sample_promised; /* By gpus_sample(). */
    uint64_t sampled_ns;
    struct backoff backoff; /* Paces samples while they fail. */
    bool is_failing;        /* The last sample did. */
    bool follows_gap, is_watched, is_closed;
    unsigned parker_failures;
    uint64_t faulty_since_ns, replaced_ns; /* While some GPU has a fault; and the sampler was. */
};

/* Starts the first look. Set `on_sample` afterwards, and check `is_known` before the loop sleeps.
 */
void gpus_init(struct gpus *gpus, struct processes *processes);

/* Forgets every tenant, and calls nothing back. */
void gpus_fini(struct gpus *gpus);

/* Call it before the process can have touched a GPU, if possible, and identify it once its pid
 * is known. */
void gpus_admit(struct gpus *gpus, struct gpu_tenant *tenant, uint64_t gpu_mask);
void gpus_identify(struct gpu_tenant *tenant, pid_t pid);

/* Its process is ending, so its memory may go before gpus_release() is called. */
void gpus_expect_exit(struct gpu_tenant *tenant);

/* Takes a sample that begins after this call, and then calls `on_sample`. If the driver fails or
 * hangs, the figures are the old ones. While there are tenants, samples are also taken unasked,
 * about once a second. */
void gpus_sample(struct gpus *gpus);

/* From now on, they are taken unasked with no tenants too. */
void gpus_watch(struct gpus *gpus);

/* A tenant has one of these under way at a time, except that a release supersedes any other. */

/* Brings `bytes` and the devices' figures up to date. */
void gpus_measure(struct gpu_tenant *tenant, gpu_done *done);

/* Moves its device memory to the host, and succeeds once the driver says that the memory is free.
 * After an error in this or in a wake, the process is fit only to be killed. */
void gpus_park(struct gpu_tenant *tenant, gpu_done *done);

/* Moves it back. One failed restore ruins a process, so this first makes sure of the room. */
void gpus_wake(struct gpu_tenant *tenant, gpu_done *done);

/* Its process has exited. Once the driver says that its memory is free, or has taken too long to,
 * the tenant is forgotten, and `done` may free it. */
void gpus_release(struct gpu_tenant *tenant, gpu_done *done);

/* What it has now, on all its GPUs together: 0 before it is admitted, and while it is parked. */
uint64_t gpus_held_bytes(const struct gpu_tenant *tenant);

/* A value for CUDA_VISIBLE_DEVICES, which the caller frees. */
char *gpus_name_devices(const struct gpus *gpus, uint64_t gpu_mask);
