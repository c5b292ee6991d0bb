/* Whose kernels one GPU has run lately, as of the driver's last sample. Zeroed means "no sample".
 *
 * Shares are of about the last second, and negative where the driver does not say. */
#pragma once

#include <jansson.h>
#include <stdint.h>
#include <sys/types.h>

struct gpu_load {
    json_t *report; /* As in driver_helper.h. */
    uint64_t sampled_ns;
};

void gpu_load_read(struct gpu_load *load, json_t *report, uint64_t now_ns);
void gpu_load_fini(struct gpu_load *load);

/* In which it ran anyone's. */
double gpu_load_of_all(const struct gpu_load *load);

/* In which it ran those of a process or of its group. Linear in the number of processes. */
double gpu_load_of(const struct gpu_load *load, pid_t pid);
