/* How much memory one more replica of a deployment would take. Pure.
 *
 * On the host, that is the newest replica's size after loading, plus the most that any replica has
 * lately grown, leaks aside. On a GPU, it is the most that any replica has lately used. Estimates
 * decide what is started, and never what is stopped.
 *
 * Both are "peaks": high-water marks that decay. A size is remembered for as long as it has been
 * recurring, so a single spike is soon forgotten and a regular one is not. A size that returns
 * after it was forgotten counts from when it first appeared. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct plan_deployment;

/* The shortest and longest times for which a size is remembered, by the caller's clock. */
struct peak_window {
    uint64_t least, most;
};

struct peak_level {
    uint64_t bytes;
    uint64_t first, last; /* When a size close to `bytes` was first and last seen. */
};

struct peak {
    struct peak_level level, forgotten;
    uint64_t since_bytes; /* The largest size since `level.last`. */
};

struct estimate {
    uint64_t loaded_bytes, loaded_ns; /* The newest replica's loaded size, and when it was seen. */
    struct peak growth, gpu;
    uint64_t kept_bytes;      /* The last measured growth that outlasted requests. */
    uint64_t held_gpu_bytes;  /* The last measured GPU memory of a replica. */
    bool has_fallen;          /* The host estimate has fallen, and no request has ended since. */
    uint64_t fallen_requests; /* The count of ended requests when `has_fallen` was set. */
};

/* Records a size, and returns the decaying high-water mark, which is never below `bytes`. */
uint64_t peak_record(struct peak *peak, uint64_t bytes, uint64_t now, struct peak_window window);

/* Sets the deployment's `host_bytes`, `gpu_bytes` and `is_warm`, before each run. `requests` is how
 * many have ever ended, and `gpu_bytes` the most that a measured replica has now, or 0. Linear. */
void estimate_update(struct plan_deployment *deployment, uint64_t requests, uint64_t gpu_bytes,
                     uint64_t now_ns);
