/* Whose memory is on one GPU. Pure: the driver's samples in, each tenant's bytes out.
 *
 * A tenant is a process of ours, with any that it starts. A byte in use is one tenant's or is
 * foreign. There are two ways to tell which:
 *
 * - By pid, once the driver has listed a tenant's process with a size. This is exact, except that
 *   bytes are no one's while a tenant that is moving or has just died is missing from the list.
 * - By difference, until then. A change in the memory in use belongs to the tenants that are
 *   coming or going; if there are none, to those that are at work; and otherwise it is foreign.
 *   The caller lets an unmeasured tenant come alone, so that the change is its size. What a tenant
 *   frees when it goes alone is its size too, and corrects any mistake.
 *
 * A sample costs the number of accounts times the number of processes. */
#pragma once

#include "base/list.h"

#include <stdint.h>
#include <sys/types.h>

struct accounting_process {
    pid_t pid;
    pid_t group;    /* 0 if the pid means nothing here. */
    uint64_t bytes; /* 0 if it is not known. */
};

struct accounting_sample {
    uint64_t used_bytes;
    const struct accounting_process *processes;
    size_t count;
};

/* Enter COMING and GOING before the memory moves. Enter the other two after a sample that began
 * once it had moved, or while the ledger is stale. */
enum account_phase {
    ACCOUNT_ABSENT,     /* Yet to start, or parked. */
    ACCOUNT_ALLOCATING, /* Starting or waking. */
    ACCOUNT_RESIDENT,
    ACCOUNT_FREEING, /* Parking or exiting. */
};

/* One tenant on one GPU. The caller owns the memory. */
struct gpu_account {
    /* Yours. */
    pid_t pid;          /* 0 until it is known. */
    bool is_unmeasured; /* Its size is not known. Entering PRESENT clears this. */
    bool is_working;    /* It has had a request since the last sample. */
    /* What it will take as it comes, or had as it began to go. Yours until it first comes. */
    uint64_t size_bytes;

    enum account_phase phase;
    uint64_t bytes;
    uint64_t listed_bytes; /* By pid: what it had when it was last listed. */
    bool has_children;     /* By pid: processes other than its first hold some of those. */
    bool frees_alone;      /* No other tenant has come or gone since it began to go. */
    struct list link;
};

struct gpu_accounting {
    /* Yours to set. */
    bool is_by_pid; /* A sample sets it too. */
    bool is_stale;  /* The driver is silent, so moves are taken on trust. A sample clears it. */

    uint64_t foreign_bytes, least_foreign_bytes;
    struct list accounts;
};

void accounting_init(struct gpu_accounting *ledger);

/* An account opens as AWAY, and may close in any phase. */
void accounting_open(struct gpu_accounting *ledger, struct gpu_account *account);
void accounting_close(struct gpu_accounting *ledger, struct gpu_account *account);
void accounting_enter(struct gpu_accounting *ledger, struct gpu_account *account,
                      enum account_phase phase);
void accounting_update(struct gpu_accounting *ledger, const struct accounting_sample *sample);

/* For a tenant whose process was on the GPU before it had an account. By difference, it is charged
 * with all that the foreign bytes have grown by. */
void accounting_take_over(struct gpu_accounting *ledger, struct gpu_account *account);

/* For a tenant that is GOING: whether the samples show that it has, as far as they can. */
bool accounting_is_freed(const struct gpu_accounting *ledger, const struct gpu_account *account);

/* For a tenant that is GOING, by difference: what it has freed. 0 if that cannot be told. */
uint64_t accounting_freed_bytes(const struct gpu_accounting *ledger,
                                const struct gpu_account *account);

uint64_t accounting_used_bytes(const struct gpu_accounting *ledger);
