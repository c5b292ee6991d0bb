/* The deadlines of a replica that is DRAINING, and the messages that it is sent.
 *
 *   "drain" ─▶ requests ─▶ "stopping" ─▶ background work ─▶ shutdown code ─▶ threads ─▶ exit
 *                                        "cut" ─▶ shutdown code ─▶ exit, or a kill
 *
 * An app may end its streams on "stopping". So unless its whole deployment is stopping, that is
 * sent only once the replica's requests have ended, or at the drain timeout. "cut" cancels its
 * work; docs/lifecycle.md lists when, under "What cuts it short". */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct replica;

struct drain {
    uint64_t began_ns;  /* 0 until "drain" is sent. */
    uint64_t served_ns; /* When the replica last had a request. */
    uint64_t kill_ns;   /* When to kill the replica; 0 until "cut" cancels its work. */
    char *work;         /* What the replica last said it is finishing, or NULL. */
    bool is_unfit;      /* The replica may never finish, so its drain may be cut short. */
    bool is_parked;     /* Its GPU memory is on the host, or may be moving. */
    bool has_sent_stopping, has_logged_wait;
};

enum stream_kinds { STREAMS_HTTP = 1, STREAMS_WEBSOCKET = 2, STREAMS_ALL = 3 };

/* Sends "drain", and checks the deadlines on the replica's timer. */
void drain_begin(struct replica *replica, bool is_parked);

/* If the deployment is stopping, sends "stopping" and closes WebSockets, in any state. Call it
 * periodically, for replicas and WebSockets that are new since the last call. */
void drain_announce_stop(struct replica *replica);

/* Ends streaming replies, in any replica state. Logs `warning` for each, unless it is NULL. */
void drain_cut_streams(struct replica *replica, enum stream_kinds kinds, const char *warning);

/* Logs the work that is lost if the replica is killed now. */
void drain_log_unfinished(const struct replica *replica);
