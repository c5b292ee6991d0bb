/* Tells the kernel's out-of-memory killer whom to take.
 *
 * Left alone it takes the largest process. It should take the replica that is growing, one that is
 * loading, or a template; then a replica with no state; then one with state; and the core last. */
#pragma once

#include <stdint.h>

struct deployments;
struct replica;

/* For a replica that has just loaded, or has been stopped for its size. */
void oom_rank(const struct replica *replica);

/* Linear, and makes a system call only if the suspect has changed. */
void oom_name_suspect(struct deployments *deployments, uint64_t now_ns);
