/* The machine's GPUs, and our replicas' use of them, as the driver tells it.
 *
 * Driver calls can hang, so they run in helper processes that can be killed, and every operation
 * here ends by a deadline. No callback runs before the call that asked for it has returned. Its
 * memory must outlive the loop. */
#pragma once

#include "policy/plan.h"
#include "replica/process.h"

struct gpu {
    unsigned number; /* As nvidia-smi shows it. */
    char uuid[96], name[96];
    uint64_t total_bytes, free_bytes;
    uint64_t foreign_bytes; /* In use, but by no tenant. */
    bool is_exclusive;
};

struct gpu_tenant;

/* `error` is NULL, or says in a few words what went wrong. */
typedef void gpu_done(struct gpu_tenant *tenant, const char *error);

/* A replica's process, and any that it starts. The caller owns the memory. */
struct gpu_tenant {
    pid_t pid;
    uint64_t gpu_mask; /* A bit for each index of `devices`. */
    uint64_t bytes;    /* On its fullest GPU, at the last sample in which it was there. */
};

struct gpus {
    bool is_known; /* The first look is over, and `count` is final. */
    unsigned count;
    struct gpu devices[PLAN_GPUS_MAX]; /* Those that an inherited CUDA_VISIBLE_DEVICES allows. */
    char *absence;                     /* Why there are none. */
    bool can_park;                     /* Until the driver says otherwise. */
    void (*on_sample)(struct gpus *gpus); /* May be NULL. */
};

/* Starts the first look. Check `is_known` before the loop sleeps. */
void gpus_init(struct gpus *gpus, struct processes *processes);

/* Forgets every tenant, and calls nothing back. */
void gpus_fini(struct gpus *gpus);

/* Call it as soon as the process is known, before it can have touched a GPU if possible. */
void gpus_admit(struct gpus *gpus, struct gpu_tenant *tenant, pid_t pid, uint64_t gpu_mask);

/* Takes a sample that begins after this call, and then calls `on_sample`. Samples are also taken
 * unasked, about once a second. */
void gpus_sample(struct gpus *gpus);

/* A tenant has one of these under way at a time, except that a release supersedes any other. */

/* Brings `bytes` and the devices' figures up to date. */
void gpus_measure(struct gpus *gpus, struct gpu_tenant *tenant, gpu_done *done);

/* Moves its device memory to the host, and succeeds once the driver says that the memory is free.
 * After an error in this or in a wake, the process is fit only to be killed. */
void gpus_park(struct gpus *gpus, struct gpu_tenant *tenant, gpu_done *done);

/* Moves it back. One failed restore ruins a process, so this first makes sure of the room. */
void gpus_wake(struct gpus *gpus, struct gpu_tenant *tenant, gpu_done *done);

/* Its process has exited. Once the driver says that its memory is free, or has taken too long to,
 * the tenant is forgotten, and `done` may free it. */
void gpus_release(struct gpus *gpus, struct gpu_tenant *tenant, gpu_done *done);

/* A value for CUDA_VISIBLE_DEVICES, which the caller frees. */
char *gpus_name_devices(const struct gpus *gpus, uint64_t gpu_mask);
