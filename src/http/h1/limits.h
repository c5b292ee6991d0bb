/* Who gets a port's descriptors, and the store's memory and files, once they are scarce.
 *
 * A port has `count_max` places, which connections and their files take, and a margin beyond them.
 * A connection that comes when the places are taken is an excess one. It is still read, so that a
 * probe gets its answer. Excess and lingering connections are the surplus, of which the oldest
 * makes way for a new client once the margin is used up.
 *
 * A connection is charged to a deployment's account from its request until its reply has left. The
 * functions that may refuse return NULL, or the text of a 503. */
#pragma once

#include "http/h1/connection.h"

/* A new connection has its socket. It may be closed on return. */
void limits_greet(struct connection *connection);

/* Whether connections that make no use of their place must give it up. */
bool limits_is_crowded(const struct connection_group *group);

/* Measures the store's room again, unless that has just been done. */
void limits_measure(struct connection_group *group);

/* Brings the store up to date with what the connection holds. */
void limits_count(struct connection *connection);

/* More of a request has arrived. */
const char *limits_check_upload(struct connection *connection);

/* A request is to join a deployment's queue. If it may, the connection is charged to `account`. */
const char *limits_charge(struct connection *connection, struct account *account);

/* Whether `size` more bytes of a reply, which come at once, can be held for the client. */
bool limits_expect_reply(struct connection *connection, uint64_t size, bool is_last,
                         bool is_repeatable);

/* The reply has left; the connection has begun to linger; it is closing. */
void limits_discharge(struct connection *connection);
void limits_note_lingering(struct connection *connection);
void limits_forget(struct connection *connection);
