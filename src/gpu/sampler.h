/* Discovers the GPUs, and takes samples of their memory and load. Private to src/gpu.
 *
 * One sample is in flight at a time. Each goes to the GPUs' accounting, and then `advance` runs. */
#pragma once

#include "gpu/gpus.h"

void sampler_discover(struct gpus *gpus);

/* Begins a sample if one is due, and sets the timer. It calls nothing back. */
void sampler_schedule(struct gpus *gpus);

/* Records for good that this machine cannot park, so that the park probe is not run again. */
void sampler_rule_out_parking(struct gpus *gpus, const char *why);
