/* Whose memory is on one GPU. Pure: the driver's samples in, each tenant's bytes out.
 *
 * A tenant is a process of ours, with any that it starts. A byte in use is some tenant's or is
 * foreign, never both. How well tenants are told apart depends on what the driver says:
 *
 * - If it lists our own pids, a tenant has its process and its process group, exactly.
 * - In a container it may list the host's. A tenant then claims the strangers that appear while it
 *   starts. Tenants that start together claim the same ones, and each is charged the largest until
 *   one of them parks or leaves, and so shows which was its own.
 * - If it gives no sizes, or no list, a tenant is "blind", and is charged with how the memory in
 *   use changed while it started. Those that start together share that evenly, and growth at other
 *   times is foreign, so the sum is right even where the parts are not.
 *
 * Each change costs about the number of accounts squared, times the number of processes. */
#pragma once

#include "base/list.h"

#include <stdint.h>
#include <sys/types.h>

struct ledger_process {
    pid_t pid;
    pid_t group;    /* 0 for a stranger: a pid that means nothing here. */
    uint64_t bytes; /* 0 if it is not known. */
};

struct ledger_sample {
    uint64_t used_bytes;
    const struct ledger_process *processes;
    size_t count;
    bool follows_gap; /* No one was watching, so what is new in it may have come long ago. */
};

/* Enter PARKING, WAKING and LEAVING before the memory moves. Enter RUNNING and PARKED only after a
 * sample that began once it had moved. */
enum ledger_phase {
    LEDGER_STARTING,
    LEDGER_RUNNING,
    LEDGER_PARKING,
    LEDGER_PARKED,
    LEDGER_WAKING,
    LEDGER_LEAVING,
};

/* One tenant on one GPU. The caller owns the memory, and reads the first three. */
struct ledger_account {
    enum ledger_phase phase;
    uint64_t bytes;
    uint64_t held_bytes; /* What it had as it began to park or leave; once parked, what it freed. */

    struct list link;
    pid_t pid;
    uint64_t opened; /* The number of the last sample before it. */
    struct ledger_claim *claims;
    size_t claim_count;
    bool is_named; /* The driver has listed it by a pid of ours, so its claims are no guesses. */
    bool is_blind;
    bool may_exit;
    bool is_in_wave; /* It has been starting at some time since no one was. */
};

struct ledger {
    uint64_t foreign_bytes;

    struct list accounts;
    struct ledger_entry *entries; /* The processes of the last sample. */
    size_t entry_count;
    uint64_t samples;
    uint64_t unlisted_bytes;         /* In use, but in the size of no entry. */
    uint64_t unlisted_foreign_bytes; /* The part of that which is no blind account's. */
    bool has_sizes;                  /* The driver has given the size of some process. */
};

void ledger_init(struct ledger *ledger);

/* Its accounts must have been closed. */
void ledger_fini(struct ledger *ledger);

/* Each of these five brings every figure up to date. An account opens as STARTING, with a `pid` of
 * 0 if it is to be identified later. */
void ledger_open(struct ledger *ledger, struct ledger_account *account, pid_t pid);
void ledger_identify(struct ledger *ledger, struct ledger_account *account, pid_t pid);
void ledger_enter(struct ledger *ledger, struct ledger_account *account, enum ledger_phase phase);
void ledger_close(struct ledger *ledger, struct ledger_account *account);
void ledger_update(struct ledger *ledger, const struct ledger_sample *sample);

/* Its memory may go at any time before it is known to be LEAVING. A process that vanishes from now
 * on may therefore be its own, and the one that stays another's. */
void ledger_expect_exit(struct ledger_account *account);

/* Whether its `bytes` may be those of another process, or include them. */
bool ledger_is_guess(const struct ledger *ledger, const struct ledger_account *account);

/* For one that has vacated: what it turns out to have had, if a process that it was suspected of
 * has stayed behind. Otherwise 0. */
uint64_t ledger_revised_bytes(struct ledger_account *account);

/* Whether processes other than its first seem to hold some of its memory. */
bool ledger_has_children(const struct ledger *ledger, const struct ledger_account *account);

/* Whether the memory of one that is LEAVING, or PARKING with its checkpoint done, is free. */
bool ledger_is_vacated(const struct ledger *ledger, const struct ledger_account *account);

/* What those that are WAKING may have yet to take. */
uint64_t ledger_awaited_bytes(const struct ledger *ledger);
