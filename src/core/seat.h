/* A replica's dealings with the GPU driver: being measured, parked, woken and released.
 *
 *   park:  (departure.h) ─▶ "rest" ─▶ "quiesced" ─▶ checkpoint ─▶ PARKED
 *   wake:  restore ─▶ open its place ─▶ "resume" ─▶ "awake"
 *
 * If a step fails, the replica is stopped. One that must be kept (policy/planner/protection.h) goes back
 * to serving or stays parked instead, unless the driver has ruined it. If the next park would fail
 * too, its deployment is not parked for a while. A silent driver fails no step. */
#pragma once

#include "core/replica.h"

/* For any replica: one with no seat is left alone. Identify it once it has a pid. */
void seat_admit(struct replica *replica);
void seat_identify(struct replica *replica);
void seat_measure(struct replica *replica);

/* Returns whether its process may be ordered now. If not, replica_order() is called when it may. */
bool seat_take_turn(struct replica *replica);

/* Call it before each plan. It says why a replica is waiting for its turn, and ends the wait of one
 * that a constructor has called, since that constructor may have the turn. */
void seat_watch_turn(struct replica *replica);

/* Takes note of its figures, and returns the one to give the plan. */
uint64_t seat_settle_bytes(struct replica *replica);

/* It has no request, and is closed to more. */
void seat_park(struct replica *replica);
void seat_note_rested(struct replica *replica);
void seat_wake(struct replica *replica);

/* It is stopping, so its device memory may go at any time. */
void seat_note_leaving(struct replica *replica);

/* Its process has gone, or never came. Frees the replica, once its device memory is free. */
void seat_release(struct replica *replica);
