#include "gpu/accounts.h"

bool gpus_are_by_pid(const struct gpus *gpus)
{
    for (unsigned i = 0; i < gpus->count; i++)
        if (gpus->devices[i].accounting.is_by_pid)
            return true;
    return false;
}

uint64_t accounts_fullest_bytes(const struct gpu_client *client)
{
    uint64_t bytes = 0;

    for (unsigned i = 0; i < client->gpus->count; i++)
        bytes = units_max(bytes, client->accounts[i].bytes);
    return bytes;
}

void accounts_enter(struct gpu_client *client, enum account_phase phase)
{
    CLIENT_EACH_GPU (i, client)
        accounting_enter(&client->gpus->devices[i].accounting, &client->accounts[i], phase);
}

void accounts_begin_freeing(struct gpu_client *client)
{
    client->has_loaded = false;
    if (accounts_first(client)->phase != ACCOUNT_ABSENT)
        accounts_enter(client, ACCOUNT_FREEING);
}

bool accounts_are_freed(const struct gpu_client *client)
{
    CLIENT_EACH_GPU (i, client)
        if (!accounting_is_freed(&client->gpus->devices[i].accounting, &client->accounts[i]))
            return false;
    return true;
}

void accounts_correct(struct gpu_client *client)
{
    uint64_t most = 0;

    for (unsigned i = 0; i < client->gpus->count; i++) {
        uint64_t freed =
            accounting_freed_bytes(&client->gpus->devices[i].accounting, &client->accounts[i]);
        if (!freed && client->accounts[i].size_bytes)
            return;
        most = units_max(most, freed);
    }
    client->is_corrected = most;
    client->bytes = most ? most : client->bytes;
}

void accounts_record_work(struct gpus *gpus)
{
    LIST_EACH (client, &gpus->clients, struct gpu_client, link) {
        uint64_t worked_ns = client->worked_ns ? client->worked_ns(client) : 0;

        for (unsigned i = 0; i < gpus->count; i++)
            client->accounts[i].is_working = worked_ns >= gpus->begun_before_ns;
        if (client->is_stopping && worked_ns != NEVER)
            accounts_begin_freeing(client);
    }
}

void accounts_publish(struct gpus *gpus)
{
    for (struct gpu *gpu = gpus->devices; gpu < gpus->devices + gpus->count; gpu++)
        gpu->foreign_bytes = gpu->accounting.foreign_bytes;
    LIST_EACH (client, &gpus->clients, struct gpu_client, link)
        if (accounts_first(client)->phase == ACCOUNT_RESIDENT && accounts_fullest_bytes(client))
            client->bytes = accounts_fullest_bytes(client);
}
