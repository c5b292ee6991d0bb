/* Frees host memory as policy/memory/pressure.h decides: stops replicas and unloads templates. */
#pragma once

#include <stdint.h>

struct deployments;

/* Call it before each plan. It may also change which replicas have memory admission. */
void reclaim_run(struct deployments *deployments, uint64_t now_ns);
