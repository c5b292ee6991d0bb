/* Brings the plan's estimates up to date, and carries out what policy/memory/pressure.h decides:
 * admits replicas, pauses them, stops them, and drops templates. */
#pragma once

#include <stdint.h>

struct deployments;

/* Call it before each plan. */
void reclaim_run(struct deployments *deployments, uint64_t now_ns);
