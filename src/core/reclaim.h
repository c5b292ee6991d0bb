/* Frees host memory as policy/memory/pressure.h decides: stops replicas and unloads templates. */
#pragma once

#include <stdint.h>

struct deployments;

/* Frees host memory if it is short, and may hold replicas back from work. Call before each plan. */
void reclaim_run(struct deployments *deployments, uint64_t now_ns);
