/* Overload control: who gets a port's descriptors, and the store's memory and files, once they are
 * scarce.
 *
 * A port may use `descriptors_max` for connections and their files, and a margin beyond that. A
 * connection that arrives at a full port is over the limit. It is still read, so that a health
 * probe gets its answer. Such connections and lingering ones are the overflow, the oldest of which
 * is closed for a new client once the margin is used up.
 *
 * A connection is charged to a deployment's account from its request until its reply has left. */
#pragma once

#include "http/h1/connection.h"

/* Counts a new connection. Returns whether an over-limit or lingering one must close for it. */
bool limits_on_accept(struct connection *connection);
void limits_join_overflow(struct connection *connection);
void limits_on_close(struct connection *connection);

/* Returns whether the port is so full that slow and idle clients get shorter timeouts. */
bool limits_is_crowded(const struct listener *listener);

/* Recomputes the limits on buffers and files from free memory and disk, at most every 100 ms. */
void limits_measure(struct listener *listener);

/* Updates the server's totals with the memory, files and descriptors the connection holds. */
void limits_count(struct connection *connection);

/* Checks a request after more of it has arrived. Returns NULL, or the text of a 503. */
const char *limits_check_upload(struct connection *connection);

/* Counts a stream's buffers against a deployment's `account`. Returns NULL, or a 503's text. */
const char *limits_charge(struct stream *stream, struct account *account);

/* Stops counting the connection's buffers against a deployment's account, if it has one. */
void limits_discharge(struct connection *connection);
