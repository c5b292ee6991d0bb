/* Keeps a client's accounts, one on each of its GPUs, in step. gpu_accounting.h has the rules. */
#pragma once

#include "gpu/gpus.h"

/* Declares `index`, which takes each index of `devices` that is in the client's mask. */
#define CLIENT_EACH_GPU(index, client)                                                             \
    for (unsigned index = 0; index < (client)->gpus->count; index++)                               \
        if ((client)->gpu_mask >> index & 1)

/* Returns the account on its first GPU. The phase and `is_unmeasured` are the same on all. */
static inline const struct gpu_account *accounts_first(const struct gpu_client *client)
{
    return &client->accounts[__builtin_ctzll(client->gpu_mask)];
}

uint64_t accounts_fullest_bytes(const struct gpu_client *client);
void accounts_enter(struct gpu_client *client, enum account_phase phase);
void accounts_begin_freeing(struct gpu_client *client);

/* Returns whether the samples show all of its memory as free, as far as they can. */
bool accounts_are_freed(const struct gpu_client *client);

/* Sets `bytes` to what it has freed, if that can be told on every one of its GPUs. */
void accounts_correct(struct gpu_client *client);

/* Marks the clients that have been working. Call it before giving the accounting a sample. */
void accounts_record_work(struct gpus *gpus);

/* Copies the accounting's figures to the public fields of the GPUs and the clients. */
void accounts_publish(struct gpus *gpus);
