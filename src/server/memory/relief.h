/* Carries out what policy/pressure.h decides: admits replicas, stops them, and drops templates. */
#pragma once

#include <stdint.h>

struct deployments;

/* Call it before each plan. */
void relief_give(struct deployments *deployments, uint64_t now_ns);
