/* Tells the kernel's out-of-memory killer which process to kill.
 *
 * By default it kills the largest. Our order is: the replica that is growing, one that is loading,
 * or a template; then a replica with no state; then one with state; and the core last. */
#pragma once

#include <stdint.h>

struct deployments;
struct replica;

/* Sets the score of a replica that has just loaded, or has been stopped for its size. */
void oom_rank(const struct replica *replica);

/* Gives the top score to the likeliest cause of a shortage. Linear, and makes a system call only if
 * that has changed. */
void oom_choose_victim(struct deployments *deployments, uint64_t now_ns);
