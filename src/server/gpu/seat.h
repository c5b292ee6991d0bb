/* A replica's dealings with the GPU driver: being measured, parked, woken and released.
 *
 *   park:  close its place ─▶ "rest" ─▶ "rested" ─▶ checkpoint ─▶ PARKED
 *   wake:  restore ─▶ open its place ─▶ "resume" ─▶ "awake"
 *
 * Parking is only an optimisation. If any step fails, the replica is killed. Unless it only lacked
 * room or samples, its deployment's replicas are stopped rather than parked from then on. */
#pragma once

#include "server/replicas/replica.h"

/* For any replica: one with no seat is left alone. Admit it before its template imports for it:
 * in a container, a process is known only by when it appears. Identify it once it has a pid. */
void seat_admit(struct replica *replica);
void seat_identify(struct replica *replica);
void seat_measure(struct replica *replica);

/* The figure to give the plan. A sure one first withdraws any higher guess that the plan has. */
uint64_t seat_settle_bytes(struct replica *replica);

void seat_park(struct replica *replica);
void seat_note_rested(struct replica *replica);
void seat_wake(struct replica *replica);

/* It is stopping, so its device memory may go at any time. */
void seat_expect_exit(struct replica *replica);

/* Its process has gone, or never came. Frees the replica, once its device memory is free. */
void seat_release(struct replica *replica);
