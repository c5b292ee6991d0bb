/* Two schedulers that anyone would write first, for the planner to be compared with.
 *
 * Each is a `schedule` hook of the sim, for alike deployments of one replica on one GPU. They are
 * told the sizes that the planner has to measure. Both park a replica that leaves if the host has
 * room for it, and otherwise stop it. */
#pragma once

#include "sim/sim.h"

/* Deployments are dealt out to the seats in order, and each seat goes round its own. A turn serves
 * the requests that were waiting when it began. */
void plain_round_robin(struct sim *sim);

/* The oldest request goes next: on the GPU where its replica is parked, or else on the first that
 * has room. A replica makes way once it has no older request. */
void plain_first_come(struct sim *sim);
