/* A replica's way out, and the few things that cut it short.
 *
 *   "drain" ─▶ requests ─▶ "stopping" ─▶ background work ─▶ shutdown code ─▶ threads ─▶ exit
 *                                        "cut" ─▶ shutdown code ─▶ exit, or a kill
 *
 * An app may end its streams when it hears "stopping". So outside a stop it hears that only once
 * its requests have ended, or at the drain timeout.
 *
 * It is cut at the deadline of a deployment that is being stopped, and otherwise only once it has
 * had no request for the hang timeout. Its streams end at the hang timeout; or at the drain
 * timeout, if the user set that or if its deployment's requests wait for its room. A replica that
 * is unfit has only the drain timeout if its event loop is blocked or if others wait for room. So
 * has a parked one, whose first call to the GPU blocks. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct replica;

struct leaving {
    uint64_t began_ns;  /* 0 until it has been told to drain. */
    uint64_t served_ns; /* When it was last seen with a request. */
    uint64_t kill_ns;   /* 0 until it has been cut. */
    char *work;         /* What it last said that it is finishing, or NULL. */
    bool is_unfit, has_hung;
    bool knows_of_stop, has_logged_wait;
};

/* For one that is stopping and has a process. It uses the replica's timer. */
void drain_begin(struct replica *replica, bool is_unfit);

/* If its deployment has a deadline, lets the app end what has no end of its own, such as event
 * streams. Call it again now and then, for replicas and WebSockets that have come since. */
void drain_announce_stop(struct replica *replica);

/* For a "finishing". `work` may be NULL. */
void drain_set_work(struct replica *replica, const char *work);

/* Says what is lost if it is killed now. */
void drain_log_unfinished(const struct replica *replica);
