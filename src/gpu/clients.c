#include "gpu/clients.h"

#include "base/alloc.h"
#include "gpu/driver_helper.h"
#include "gpu/sampler.h"

#include <assert.h>
#include <stdlib.h>

#define STEP_TIMEOUT_NS SECONDS(5) /* The wait for GPU samples to show a change. */
#define ROOM_TIMEOUT_NS SECONDS(2)
#define UNSEEN_EXIT_TIMEOUT_NS SECONDS(1) /* With no per-pid figures, an exit may not show. */

/* The timeout of a park or a wake, plus a time per byte. It is generous: a VM may be slow to supply
 * fresh host pages, and a checkpoint that is cut short ends its deployment's parking. */
#define COPY_TIMEOUT_NS SECONDS(10)
enum { COPY_TIMEOUT_NS_PER_BYTE = 3 };

/* The longest that a loading client keeps others from loading. If two then load together, their
 * sizes are estimates until each has been parked or has exited. */
#define TURN_NS SECONDS(60)

enum { LOCK_TRIES_MAX = 3 };

static bool has_fault(const struct gpu_client *client)
{
    CLIENT_EACH_GPU (i, client)
        if (client->gpus->devices[i].fault)
            return true;
    return false;
}

/* Returns whether all the client's GPUs have been sampled since its current step began. */
static bool has_figures(const struct gpu_client *client)
{
    return !has_fault(client) && client->gpus->samples_ended >= client->first_sample;
}

/* Moves the client to `step`, which waits for a fresh GPU sample. `timeout_ns` may be NEVER. */
static void await_samples(struct gpu_client *client, enum gpu_step step, uint64_t timeout_ns)
{
    client->step = step;
    client->first_sample = client->gpus->samples_wanted = client->gpus->samples_begun + 1;
    client->deadline_ns = units_after(uv_hrtime(), timeout_ns);
}

static void end(struct gpu_client *client, const char *error)
{
    client->step = client->step == GPU_RELEASING ? GPU_RELEASED : GPU_ENDED;
    client->deadline_ns = NEVER;
    alloc_replace(&client->error, error ? alloc_string(error) : NULL);
}

/* ---- A client's accounts, one on each of its GPUs; gpu_accounting.h has the rules ---- */

/* Returns the client's first per-GPU account, to read what all share: phase and `is_unmeasured`. */
static const struct gpu_account *accounts_first(const struct gpu_client *client)
{
    return &client->accounts[__builtin_ctzll(client->gpu_mask)];
}

static uint64_t accounts_fullest_bytes(const struct gpu_client *client)
{
    uint64_t bytes = 0;

    for (unsigned i = 0; i < client->gpus->count; i++)
        bytes = units_max(bytes, client->accounts[i].bytes);
    return bytes;
}

static void accounts_enter(struct gpu_client *client, enum account_phase phase)
{
    CLIENT_EACH_GPU (i, client)
        accounting_enter(&client->gpus->devices[i].accounting, &client->accounts[i], phase);
}

static void accounts_begin_freeing(struct gpu_client *client)
{
    client->has_loaded = false;
    if (accounts_first(client)->phase != ACCOUNT_ABSENT)
        accounts_enter(client, ACCOUNT_FREEING);
}

static bool accounts_are_freed(const struct gpu_client *client)
{
    CLIENT_EACH_GPU (i, client)
        if (!accounting_is_freed(&client->gpus->devices[i].accounting, &client->accounts[i]))
            return false;
    return true;
}

/* Corrects the client's `bytes` to what its park or exit freed, if that is known on every GPU. */
static void accounts_correct(struct gpu_client *client)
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

void clients_record_work(struct gpus *gpus)
{
    LIST_EACH (client, &gpus->clients, struct gpu_client, link) {
        uint64_t worked_ns = client->worked_ns ? client->worked_ns(client) : 0;

        for (unsigned i = 0; i < gpus->count; i++)
            client->accounts[i].is_working = worked_ns >= gpus->begun_before_ns;
        if (client->is_stopping && worked_ns != NEVER)
            accounts_begin_freeing(client);
    }
}

/* Copies the accounting's figures to the public fields of the GPUs and the clients. */
static void accounts_publish(struct gpus *gpus)
{
    for (struct gpu *gpu = gpus->devices; gpu < gpus->devices + gpus->count; gpu++)
        gpu->foreign_bytes = gpu->accounting.foreign_bytes;
    LIST_EACH (client, &gpus->clients, struct gpu_client, link)
        if (accounts_first(client)->phase == ACCOUNT_RESIDENT && accounts_fullest_bytes(client))
            client->bytes = accounts_fullest_bytes(client);
}

void client_forget(struct gpu_client *client)
{
    CLIENT_EACH_GPU (i, client)
        accounting_close(&client->gpus->devices[i].accounting, &client->accounts[i]);
    list_remove(&client->link);
    free(client->accounts);
    client->accounts = NULL;
    alloc_replace(&client->error, NULL);
}

/* ---- Loading ---- */

/* Returns whether the client may begin to load. Waiting clients go in the order in which they
 * asked, so that a stream of measured clients cannot starve an unmeasured one. */
static bool may_load(const struct gpu_client *client)
{
    const struct gpus *gpus = client->gpus;
    uint64_t now_ns = uv_hrtime();
    bool is_ahead = true;

    LIST_EACH (other, &gpus->clients, struct gpu_client, link) {
        is_ahead &= other != client;
        if (other == client || !(other->gpu_mask & client->gpu_mask))
            continue;
        if (other == &gpus->probe.client)
            return false;
        bool goes_first =
            now_ns < other->turn_ends_ns || (is_ahead && other->step == GPU_AWAITING_TURN);
        if (goes_first && !gpus_are_by_pid(gpus) && !client->is_urgent &&
            (accounts_first(client)->is_unmeasured || accounts_first(other)->is_unmeasured))
            return false;
    }
    return true;
}

static void begin_turn(struct gpu_client *client)
{
    client->turn_ends_ns = uv_hrtime() + TURN_NS;
    accounts_enter(client, ACCOUNT_ALLOCATING);
}

static bool has_moving_neighbour(const struct gpu_client *client)
{
    LIST_EACH (other, &client->gpus->clients, struct gpu_client, link) {
        enum gpu_step step = other->step;
        if (other->gpu_mask & client->gpu_mask &&
            (step == GPU_CHECKPOINTING || step == GPU_FREEING || step == GPU_RESTORING ||
             step == GPU_RESTORED || step == GPU_RELEASING || step == GPU_RELEASED))
            return true;
    }
    return false;
}

static void finish_loading(struct gpu_client *client)
{
    accounts_enter(client, ACCOUNT_RESIDENT);
    client->loaded_bytes = accounts_fullest_bytes(client);
    client->is_measured = true;
    client->has_loaded = false;
}

/* Records a loaded client's size. With no per-pid figures, first lets moves on its GPUs finish. */
static void measure(struct gpu_client *client, bool is_late)
{
    if (has_fault(client)) {
        end(client, "the NVIDIA driver is not reporting on its GPUs");
    } else if (gpus_are_by_pid(client->gpus) || is_late || !has_moving_neighbour(client)) {
        finish_loading(client);
        end(client, NULL);
    } else {
        return;
    }
    client->turn_ends_ns = 0;
}

/* ---- Parking and waking ---- */

void clients_start_checkpointer(struct gpus *gpus)
{
    if (!gpus->checkpointer.helper)
        driver_call(&gpus->checkpointer, json_pack("{ss}", "op", "start"), STEP_TIMEOUT_NS, NULL,
                    NULL);
}

static driver_done on_copied;

static void copy(struct gpu_client *client, enum gpu_step step)
{
    bool is_parking = step == GPU_CHECKPOINTING;
    uint64_t bytes = 0;

    if (client->is_stopping) { /* The driver could hang on a process that is dying. */
        end(client, "it is stopping");
        return;
    }
    client->has_loaded = false;
    accounts_enter(client, is_parking ? ACCOUNT_FREEING : ACCOUNT_ALLOCATING);
    for (unsigned i = 0; i < client->gpus->count; i++)
        bytes += client->accounts[i].size_bytes;
    client->step = step;
    client->deadline_ns = NEVER; /* The driver call has its own deadline. */
    driver_call(&client->gpus->checkpointer,
                json_pack("{ss si sb}", "op", is_parking ? "park" : "wake", "pid", client->pid,
                          "seek_children", !gpus_are_by_pid(client->gpus)),
                COPY_TIMEOUT_NS + bytes * COPY_TIMEOUT_NS_PER_BYTE, on_copied, client);
}

static void on_copied(void *context, json_t *answer, const char *error)
{
    struct gpu_client *client = context;
    bool is_busy = json_is_true(json_object_get(answer, "is_busy"));

    client->has_no_context = json_is_true(json_object_get(answer, "has_no_context"));
    client->is_transient_failure = is_busy || json_is_true(json_object_get(answer, "is_broken"));
    if (client->gpus->can_park)
        clients_start_checkpointer(client->gpus);
    if (is_busy && ++client->lock_tries < LOCK_TRIES_MAX) {
        copy(client, GPU_CHECKPOINTING);
    } else if (error) {
        client->is_intact = json_is_true(json_object_get(answer, "is_intact"));
        if (client->is_intact)
            accounts_enter(client, ACCOUNT_RESIDENT);
        end(client, error);
    } else {
        await_samples(client, client->step == GPU_CHECKPOINTING ? GPU_FREEING : GPU_RESTORED,
                      STEP_TIMEOUT_NS);
    }
    client->gpus->advance(client->gpus);
}

static void inspect(struct gpu_client *client)
{
    for (unsigned i = 0; i < client->gpus->count; i++) {
        if (client->accounts[i].has_children) {
            client->is_intact = true;
            end(client, DRIVER_HAS_CHILDREN);
            return;
        }
    }
    client->lock_tries = 0;
    copy(client, GPU_CHECKPOINTING);
}

/* Waits for a sample to show the memory as free. With no figures by pid, the checkpoint or the exit
 * is taken to have freed it. */
static void await_freed(struct gpu_client *client, bool is_late)
{
    bool is_by_pid = gpus_are_by_pid(client->gpus);
    bool is_trusted = has_fault(client) || (!is_by_pid && (is_late || client->step == GPU_FREEING));

    if (is_trusted || accounts_are_freed(client)) {
        accounts_correct(client);
        accounts_enter(client, ACCOUNT_ABSENT);
        end(client, NULL);
    } else if (is_late) {
        end(client, "the driver still counts its memory as in use");
    }
}

static void await_room(struct gpu_client *client, bool is_late)
{
    CLIENT_EACH_GPU (i, client) {
        const struct gpu *gpu = &client->gpus->devices[i];
        uint64_t needed = client->accounts[i].size_bytes;
        uint64_t awaited = 0, free_bytes = gpu->free_bytes;

        if (gpu->fault)
            free_bytes = units_less(gpu->total_bytes, accounting_used_bytes(&gpu->accounting));
        LIST_EACH (other, &client->gpus->clients, struct gpu_client, link)
            if (other->step == GPU_RESTORING || other->step == GPU_RESTORED)
                awaited += units_less(other->accounts[i].size_bytes, other->accounts[i].bytes);
        if (needed + awaited <= free_bytes)
            continue;

        /* Restart the timeout while another wake or a GPU fault makes the free memory uncertain. */
        bool is_unsure = awaited || gpu->fault;
        uint64_t deadline_ns = uv_hrtime() + ROOM_TIMEOUT_NS;
        client->deadline_ns = is_unsure ? deadline_ns : units_min(deadline_ns, client->deadline_ns);
        if (is_late && !is_unsure) {
            char *error = alloc_format("it needs %s on GPU %u, where %s is free",
                                       units_show_bytes(needed).text, gpu->number,
                                       units_show_bytes(free_bytes).text);
            client->is_transient_failure = client->is_intact = true;
            end(client, error);
            free(error);
        }
        return;
    }
    if (client->has_no_context) {
        accounts_enter(client, ACCOUNT_RESIDENT);
        end(client, NULL);
    } else {
        copy(client, GPU_RESTORING);
    }
}

/* ---- Steps ---- */

/* Takes one step for a client that has had a sample since its step began, or will get none. */
static void advance(struct gpu_client *client, bool is_late)
{
    switch (client->step) {
    case GPU_IDLE:
        if (client->has_loaded && has_figures(client))
            finish_loading(client);
        break;
    case GPU_AWAITING_TURN:
        if (client == &client->gpus->probe.client || may_load(client)) {
            begin_turn(client);
            end(client, NULL);
        } else if (!client->gpus->probe.is_running) {
            client->has_waited_for_turn = true;
        }
        break;
    case GPU_MEASURING:
        measure(client, is_late);
        break;
    case GPU_INSPECTING:
        inspect(client);
        break;
    case GPU_FREEING:
    case GPU_RELEASING:
        await_freed(client, is_late);
        break;
    case GPU_AWAITING_ROOM:
        await_room(client, is_late);
        break;
    case GPU_RECOVERING:
        copy(client, GPU_RESTORING);
        break;
    case GPU_RESTORED:
        accounts_enter(client, ACCOUNT_RESIDENT);
        end(client, NULL);
        break;
    case GPU_CHECKPOINTING:
    case GPU_RESTORING:
    case GPU_ENDED:
    case GPU_RELEASED:
        break;
    }
}

bool clients_call_one_back(struct gpus *gpus)
{
    LIST_EACH (client, &gpus->clients, struct gpu_client, link) {
        if (client->step != GPU_ENDED && client->step != GPU_RELEASED)
            continue;
        char *error = client->error;
        client->error = NULL;
        if (client->step == GPU_RELEASED) {
            client_forget(client);
            accounts_publish(gpus);
        }
        client->is_measuring &= client->step == GPU_RELEASED;
        client->step = GPU_IDLE;
        client->done(client, error);
        free(error);
        return true;
    }
    return false;
}

void clients_advance(struct gpus *gpus)
{
    uint64_t now_ns = uv_hrtime();

    LIST_EACH (client, &gpus->clients, struct gpu_client, link)
        if (has_figures(client) || has_fault(client))
            advance(client, now_ns >= client->deadline_ns);
    accounts_publish(gpus);
}

/* ---- Operations ---- */

static void begin(struct gpu_client *client, enum gpu_step step, uint64_t timeout_ns,
                  gpu_done *done)
{
    assert(client->accounts && (client->step == GPU_IDLE || step == GPU_RELEASING));
    client->done = done;
    client->is_transient_failure = client->is_intact = client->is_corrected = false;
    client->gpus->must_advance |= has_fault(client);
    await_samples(client, step, timeout_ns);
    sampler_schedule(client->gpus);
}

void gpu_client_register(struct gpus *gpus, struct gpu_client *client, uint64_t gpu_mask,
                         const uint64_t *loaded_bytes)
{
    assert(gpus->is_known && gpus->count && gpu_mask);
    *client = (struct gpu_client){.gpu_mask = gpu_mask,
                                  .gpus = gpus,
                                  .accounts = alloc_zeroed(gpus->count, sizeof *client->accounts),
                                  .deadline_ns = NEVER};
    list_append(&gpus->clients, &client->link);
    CLIENT_EACH_GPU (i, client) {
        accounting_open(&gpus->devices[i].accounting, &client->accounts[i]);
        client->accounts[i].is_unmeasured = !loaded_bytes;
        client->accounts[i].size_bytes = loaded_bytes ? *loaded_bytes : 0;
    }
    gpus->samples_wanted = gpus->samples_begun + 1;
    sampler_schedule(gpus);
    if (gpus->can_park)
        clients_start_checkpointer(gpus);
}

void client_await_turn(struct gpu_client *client, gpu_done *done)
{
    list_remove(&client->link);
    list_append(&client->gpus->clients, &client->link);
    begin(client, GPU_AWAITING_TURN, NEVER, done);
}

bool client_request_turn(struct gpu_client *client, gpu_done *done)
{
    /* With no per-pid figures, the client must wait for a baseline sample before it loads. */
    bool may_begin = gpus_are_by_pid(client->gpus) && may_load(client);
    if (may_begin)
        begin_turn(client);
    else
        client_await_turn(client, done);
    return may_begin;
}

void gpu_client_take_over(struct gpu_client *client)
{
    begin_turn(client);
    CLIENT_EACH_GPU (i, client)
        accounting_take_over(&client->gpus->devices[i].accounting, &client->accounts[i]);
    accounts_publish(client->gpus);
}

void gpu_client_expedite(struct gpu_client *client)
{
    if (client->step != GPU_AWAITING_TURN || client->is_urgent)
        return;
    client->is_urgent = client->gpus->must_advance = true;
    sampler_schedule(client->gpus);
}

void gpu_client_measure(struct gpu_client *client, gpu_done *done)
{
    client->has_loaded = client->is_measuring = true;
    begin(client, GPU_MEASURING, STEP_TIMEOUT_NS, done);
}

void gpu_client_park(struct gpu_client *client, gpu_done *done)
{
    begin(client, GPU_INSPECTING, STEP_TIMEOUT_NS, done);
}

void gpu_client_wake(struct gpu_client *client, gpu_done *done)
{
    begin(client, GPU_AWAITING_ROOM, STEP_TIMEOUT_NS, done);
}

void gpu_client_recover(struct gpu_client *client, gpu_done *done)
{
    begin(client, GPU_RECOVERING, STEP_TIMEOUT_NS, done);
}

void gpu_client_release(struct gpu_client *client, gpu_done *done)
{
    driver_forget(&client->gpus->checkpointer, client);
    client->turn_ends_ns = 0;
    accounts_begin_freeing(client);
    begin(client, GPU_RELEASING,
          gpus_are_by_pid(client->gpus) ? STEP_TIMEOUT_NS : UNSEEN_EXIT_TIMEOUT_NS, done);
}
