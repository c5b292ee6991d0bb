/* How busy one GPU has been, and with whose kernels, as of the last sample. Zeroed means no sample.
 *
 * A load is a fraction of about the last second, and negative where the driver does not say. */
#pragma once

#include <jansson.h>
#include <stdint.h>
#include <sys/types.h>

struct gpu_load {
    json_t *report; /* The GPU's part of a "sample" answer; see driver_helper.h. */
    uint64_t sampled_ns;
};

void gpu_load_read(struct gpu_load *load, json_t *report, uint64_t now_ns);
void gpu_load_fini(struct gpu_load *load);

double gpu_load_of_all(const struct gpu_load *load);

/* Returns the load of one process and its group. Linear in the number of processes. */
double gpu_load_of(const struct gpu_load *load, pid_t pid);
