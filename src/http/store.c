#include "http/store.h"

#include "base/units.h"

#define ROOM_MIN_BYTES MIB(64)
#define MEMORY_LIMIT_MIN_BYTES MIB(32)
#define CROWDED_MAX_BYTES MIB(64)
#define DISK_LIMIT_MIN_BYTES GIB(4) /* Applies if the disk has twice as much free. */

enum { ACCOUNT_TIMES_FREE = 3, SMALL_ACCOUNT_TIMES_FREE = 7 };

void store_set_room(struct store *store, struct store_room room)
{
    uint64_t room_bytes = units_max(room.memory_bytes, ROOM_MIN_BYTES);
    uint64_t disk_bytes = units_after(room.free_disk_bytes, store->held.file_bytes);
    uint64_t limit_bytes =
        room.files_are_memory ? room_bytes / 3 : units_max(room_bytes, DISK_LIMIT_MIN_BYTES);
    uint64_t ceiling_bytes = room.files_are_memory ? room_bytes / 4 * 3 : limit_bytes * 2;

    store->memory_limit_bytes = units_max(room_bytes / 8, MEMORY_LIMIT_MIN_BYTES);
    store->memory_ceiling_bytes = room_bytes / 4 * 3;
    store->crowded_bytes = units_min(store->memory_limit_bytes / 4, CROWDED_MAX_BYTES);
    store->file_limit_bytes = units_min(limit_bytes, disk_bytes / 2);
    store->file_ceiling_bytes = units_min(ceiling_bytes, disk_bytes / 10 * 9);
    store->files_are_memory = room.files_are_memory;
    store->files_in_memory_bytes = store->files_are_memory ? store->held.file_bytes : 0;
}

static void change(struct store_usage *sum, const struct store_usage *held,
                   const struct store_usage *now)
{
    sum->descriptors += now->descriptors - held->descriptors;
    sum->memory_bytes += now->memory_bytes - held->memory_bytes;
    sum->file_bytes += now->file_bytes - held->file_bytes;
    sum->reserved_bytes += now->reserved_bytes - held->reserved_bytes;
    sum->unspooled_bytes += now->unspooled_bytes - held->unspooled_bytes;
    sum->paused_bytes += now->paused_bytes - held->paused_bytes;
}

void store_change(struct store *store, struct account *account, struct store_usage held,
                  struct store_usage now)
{
    change(&store->held, &held, &now);
    if (account)
        change(&account->held, &held, &now);
    store->files_in_memory_bytes = store->files_are_memory ? store->held.file_bytes : 0;
}

bool store_fits_memory(const struct store *store, const struct account *account, uint64_t size)
{
    bool is_small = size <= STORE_SMALL_BYTES;
    uint64_t limit_bytes = is_small ? store->memory_limit_bytes : store->memory_limit_bytes / 4 * 3;
    uint64_t free_bytes = units_less(limit_bytes, store->held.memory_bytes);
    uint64_t times = is_small ? SMALL_ACCOUNT_TIMES_FREE : ACCOUNT_TIMES_FREE;

    return free_bytes && (!account || account->held.memory_bytes <= times * free_bytes);
}

static uint64_t count_files(const struct store_usage *usage)
{
    return usage->file_bytes + usage->reserved_bytes;
}

bool store_fits_new_file(const struct store *store, const struct account *account,
                         struct store_usage held, uint64_t size)
{
    uint64_t all_bytes = count_files(&store->held);
    uint64_t others_bytes =
        units_less(account ? count_files(&account->held) : all_bytes, count_files(&held));

    if (others_bytes <= store->file_limit_bytes / 16) /* This file is nearly the only one. */
        return store_fits_file_growth(store, size);
    if (units_after(all_bytes, size) > store->file_limit_bytes)
        return false;
    return !account ||
           others_bytes <= ACCOUNT_TIMES_FREE * (store->file_limit_bytes - all_bytes - size);
}

bool store_fits_file_growth(const struct store *store, uint64_t size)
{
    uint64_t file_bytes = units_after(count_files(&store->held), size);

    return file_bytes <= store->file_ceiling_bytes &&
           (!store->files_are_memory ||
            file_bytes + store->held.unspooled_bytes <= store->memory_ceiling_bytes);
}

static uint64_t count_large_in_memory(const struct store *store, const struct store_usage *usage)
{
    return usage->unspooled_bytes + (store->files_are_memory ? count_files(usage) : 0);
}

bool store_fits_unspooled_reply(const struct store *store, const struct account *account,
                                uint64_t size, bool is_repeatable)
{
    bool is_alone = !account->held.unspooled_bytes && !account->held.file_bytes;
    uint64_t limit_bytes =
        is_repeatable && !is_alone ? store->memory_limit_bytes : store->memory_ceiling_bytes;
    uint64_t all_bytes = count_large_in_memory(store, &store->held) + size;

    return all_bytes <= limit_bytes && count_large_in_memory(store, &account->held) <=
                                           ACCOUNT_TIMES_FREE * (limit_bytes - all_bytes);
}

/* Limits the large pieces of streamed replies that wait for slow clients. The app's own copy of
 * each piece lowers the ceiling, so in effect they get under half of the spare memory. */
bool store_fits_paused_piece(const struct store *store, const struct account *account,
                             uint64_t size)
{
    return !account->held.paused_bytes ||
           store->held.paused_bytes + size <= store->memory_ceiling_bytes;
}

bool store_may_refuse(const struct store *store, const struct account *account)
{
    return (account->held.file_bytes && count_files(&store->held) > store->file_limit_bytes / 4) ||
           (account->held.paused_bytes &&
            store->held.paused_bytes > store->memory_ceiling_bytes / 4);
}
