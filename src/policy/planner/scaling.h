/* A deployment's autoscaling settings. A fixed count has `min_replicas == max_replicas`. */
#pragma once

#include "base/units.h"

/* The default delays. A seat is given up soon, but a parked replica costs only host memory. */
#define SCALING_DOWN_DELAY_NS SECONDS(600)
#define SCALING_PARKED_NS SECONDS(86400)

/* When a dip in demand restarts `up_delay_ns`. MEAN: if the mean over `look_back_ns` is low too.
 * MAX: if the dip lasts for all of that time. MIN: always. */
enum scaling_aggregation { SCALING_MEAN, SCALING_MAX, SCALING_MIN };

/* A replica count that exceeds a whole number by this little does so only through rounding. */
#define SCALING_SLACK 1e-9

struct scaling {
    uint32_t min_replicas, max_replicas, initial_replicas;
    double target; /* Running and waiting requests for each replica. */
    uint64_t up_delay_ns;
    uint64_t down_delay_ns, zero_delay_ns; /* The last replica uses `zero_delay_ns`. */
    uint64_t parked_ns;                    /* How long an unused parked replica is kept. */
    uint64_t look_back_ns;
    enum scaling_aggregation aggregation;
    double up_factor, down_factor; /* A step's part of the gap to the wanted replica count. */
};

/* Returns the default settings for a deployment that gives only a minimum and a maximum. */
static inline struct scaling scaling_between(uint32_t low, uint32_t high)
{
    return (struct scaling){.min_replicas = low,
                            .max_replicas = high,
                            .target = 2,
                            .up_delay_ns = SECONDS(30),
                            .down_delay_ns = SCALING_DOWN_DELAY_NS,
                            .zero_delay_ns = SCALING_DOWN_DELAY_NS,
                            .parked_ns = SCALING_PARKED_NS,
                            .look_back_ns = SECONDS(30),
                            .up_factor = 1,
                            .down_factor = 1};
}

/* Returns how many replicas the deployment starts with. */
static inline uint32_t scaling_first_count(const struct scaling *scaling)
{
    uint64_t wanted = units_max(scaling->min_replicas, scaling->initial_replicas);
    return (uint32_t)units_min(wanted, scaling->max_replicas);
}
