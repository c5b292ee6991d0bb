/* One bound on the memory and the files that the core holds for all clients together.
 * Pure: its owner says how much room there is.
 *
 * The limits are parts of the room, which is what replicas and templates leave of the memory
 * budget. New work must fit the limits. Work that has begun, and a deployment's only large body or
 * reply, may go on to the ceiling.
 *
 * A account is what one deployment's clients hold. It may grow to only a few times what is still
 * free, so a deployment with no neighbours gets most of a limit, and never the last of it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A connection that holds no more is served for as long as there is any room. */
enum { STORE_SMALL_BYTES = 16 << 10 };

struct store_usage {
    uint64_t descriptors;
    uint64_t memory_bytes, file_bytes;
    uint64_t promised_bytes; /* Of files, and yet to be written. */
    /* Of a large reply that got no file. It is no part of `memory_bytes`, so that one slow reader
     * cannot close the port. */
    uint64_t unspooled_bytes;
    /* Of the large piece at which a stream waits for its client. Its app usually keeps a copy. */
    uint64_t paused_bytes;
};

/* It outlives its owner for as long as a connection is charged to it. */
struct account {
    struct store_usage held;
    bool is_abandoned;
};

struct store_room {
    uint64_t memory_bytes;
    uint64_t free_disk_bytes; /* In the folder of the files. */
    bool files_are_memory;    /* As on tmpfs. */
};

struct store {
    struct store_usage held;
    uint64_t files_in_memory_bytes; /* They count against the budget, but are in no PSS. */

    bool files_are_memory;
    uint64_t crowded_bytes, memory_limit_bytes, memory_ceiling_bytes;
    uint64_t file_limit_bytes, file_ceiling_bytes;
};

/* Call it first, on a zeroed store, and again whenever the room may have changed. */
void store_set_room(struct store *store, struct store_room room);

/* Records that a holder's `held` has become `now`. `account` may be NULL. */
void store_change(struct store *store, struct account *account, struct store_usage held,
                  struct store_usage now);

/* Whatever can wait in a file or in the kernel should. */
static inline bool store_is_crowded(const struct store *store)
{
    return store->held.memory_bytes > store->crowded_bytes;
}

/* Requests will soon be refused, so even small bodies should be in files, and at once. */
static inline bool store_is_short(const struct store *store)
{
    return store->held.memory_bytes > store->memory_limit_bytes / 8 * 3;
}

/* Whether a request that holds `size` in memory may go on. `account` may be NULL. */
bool store_takes_memory(const struct store *store, const struct account *account, uint64_t size);

/* Whether a holder of `held` may begin a file of `size` more bytes. `account` may be NULL. */
bool store_takes_file(const struct store *store, const struct account *account, struct store_usage held,
                      uint64_t size);

/* Whether work that has begun may add `size` bytes to its file. */
bool store_extends_file(const struct store *store, uint64_t size);

/* Whether a reply that gets no file may stay in memory. One that its client can simply ask for
 * again counts as new work. */
bool store_keeps_reply(const struct store *store, const struct account *account, uint64_t size,
                       bool is_repeatable);

/* Whether a stream may begin with a piece of this size. */
bool store_takes_pause(const struct store *store, const struct account *account, uint64_t size);

/* Whether the account is near enough to a limit that its next large reply may find no room. */
bool store_may_refuse(const struct store *store, const struct account *account);

struct account *account_new(void);
void account_abandon(struct account *account);

/* A connection has stopped being charged to it. */
void account_note_left(struct account *account);
