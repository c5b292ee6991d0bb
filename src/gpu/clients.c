#include "gpu/clients.h"

#include "base/alloc.h"
#include "gpu/driver_helper.h"
#include "gpu/proof.h"

#include <assert.h>
#include <stdlib.h>

#define STEP_TIMEOUT_NS SECONDS(5) /* For a step that waits for the figures to change. */
#define ROOM_TIMEOUT_NS SECONDS(2)
#define UNSEEN_EXIT_TIMEOUT_NS SECONDS(1) /* By difference, the change may have been missed. */

/* A checkpoint writes to fresh host pages, which a virtual machine may be slow to supply, and one
 * that is cut short ends its deployment's parking. */
#define COPY_TIMEOUT_NS SECONDS(10)
enum { COPY_TIMEOUT_NS_PER_BYTE = 3 };

/* After this, a constructor holds up no other. Their figures are rough until each has gone once. */
#define TURN_NS SECONDS(60)

enum { LOCK_TRIES_MAX = 3 };

static bool sits_on(const struct gpu_client *tenant, unsigned index)
{
    return tenant->gpu_mask >> index & 1;
}

/* On its first GPU. Its phase and `is_unmeasured` are the same on all. */
static const struct gpu_account *account_of(const struct gpu_client *tenant)
{
    return &tenant->accounts[__builtin_ctzll(tenant->gpu_mask)];
}

static bool is_silent(const struct gpu_client *tenant)
{
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        if (sits_on(tenant, i) && tenant->gpus->devices[i].fault)
            return true;
    return false;
}

/* Of all its GPUs, and from since its step began. */
static bool has_figures(const struct gpu_client *tenant)
{
    return !is_silent(tenant) && tenant->gpus->samples_ended >= tenant->first_sample;
}

static uint64_t fullest_bytes(const struct gpu_client *tenant)
{
    uint64_t bytes = 0;

    for (unsigned i = 0; i < tenant->gpus->count; i++)
        bytes = units_max(bytes, tenant->accounts[i].bytes);
    return bytes;
}

/* Copies the ledgers' figures to where the caller reads them. */
static void publish(struct gpus *gpus)
{
    for (struct gpu *gpu = gpus->devices; gpu < gpus->devices + gpus->count; gpu++)
        gpu->foreign_bytes = gpu->ledger.foreign_bytes;
    LIST_EACH (tenant, &gpus->tenants, struct gpu_client, link)
        if (account_of(tenant)->phase == ACCOUNT_RESIDENT && fullest_bytes(tenant))
            tenant->bytes = fullest_bytes(tenant);
}

static void enter_phase(struct gpu_client *tenant, enum account_phase phase)
{
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        if (sits_on(tenant, i))
            accounting_enter(&tenant->gpus->devices[i].ledger, &tenant->accounts[i], phase);
}

static void forget(struct gpu_client *tenant)
{
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        if (sits_on(tenant, i))
            accounting_close(&tenant->gpus->devices[i].ledger, &tenant->accounts[i]);
    list_remove(&tenant->link);
    free(tenant->accounts);
    tenant->accounts = NULL;
    alloc_replace(&tenant->error, NULL);
}

/* `timeout_ns` may be NEVER. */
static void await_samples(struct gpu_client *tenant, enum gpu_step step, uint64_t timeout_ns)
{
    tenant->step = step;
    tenant->first_sample = tenant->gpus->samples_wanted = tenant->gpus->samples_begun + 1;
    tenant->deadline_ns = units_after(uv_hrtime(), timeout_ns);
}

static void end(struct gpu_client *tenant, const char *error)
{
    tenant->step = tenant->step == GPU_RELEASING ? GPU_RELEASED : GPU_ENDED;
    tenant->deadline_ns = NEVER;
    alloc_replace(&tenant->error, error ? alloc_string(error) : NULL);
}

/* ---- Loading ---- */

/* Those that wait go in the order in which they asked, so that a stream of measured tenants cannot
 * keep an unmeasured one waiting. */
static bool is_its_turn(const struct gpu_client *tenant)
{
    const struct gpus *gpus = tenant->gpus;
    uint64_t now_ns = uv_hrtime();
    bool is_ahead = true;

    LIST_EACH (other, &gpus->tenants, struct gpu_client, link) {
        is_ahead &= other != tenant;
        if (other == tenant || !(other->gpu_mask & tenant->gpu_mask))
            continue;
        if (other == &gpus->proof.tenant)
            return false;
        bool goes_first =
            now_ns < other->turn_ends_ns || (is_ahead && other->step == GPU_AWAITING_TURN);
        if (goes_first && !gpus->is_by_pid && !tenant->is_urgent &&
            (account_of(tenant)->is_unmeasured || account_of(other)->is_unmeasured))
            return false;
    }
    return true;
}

static void begin_turn(struct gpu_client *tenant)
{
    tenant->turn_ends_ns = uv_hrtime() + TURN_NS;
    enter_phase(tenant, ACCOUNT_ALLOCATING);
}

static bool has_neighbour_in_transit(const struct gpu_client *tenant)
{
    LIST_EACH (other, &tenant->gpus->tenants, struct gpu_client, link) {
        enum gpu_step step = other->step;
        if (other->gpu_mask & tenant->gpu_mask &&
            (step == GPU_CHECKPOINTING || step == GPU_VACATING || step == GPU_RESTORING ||
             step == GPU_RETURNING || step == GPU_RELEASING || step == GPU_RELEASED))
            return true;
    }
    return false;
}

static void finish_loading(struct gpu_client *tenant)
{
    enter_phase(tenant, ACCOUNT_RESIDENT);
    tenant->loaded_bytes = fullest_bytes(tenant);
    tenant->is_measured = true;
    tenant->has_loaded = false;
}

/* By difference, its figure is right only once its neighbours' moves are in the books. */
static void measure(struct gpu_client *tenant, bool is_late)
{
    if (is_silent(tenant)) {
        end(tenant, "the NVIDIA driver is not reporting on its GPUs");
    } else if (tenant->gpus->is_by_pid || is_late || !has_neighbour_in_transit(tenant)) {
        finish_loading(tenant);
        end(tenant, NULL);
    } else {
        return;
    }
    tenant->turn_ends_ns = 0;
}

/* ---- Parking and waking ---- */

static void on_parker_started(void *context, json_t *answer, const char *error)
{
    (void)context, (void)answer, (void)error; /* If it has not, the next call starts another. */
}

void tenants_warm_parker(struct gpus *gpus)
{
    if (!gpus->parker.helper)
        driver_call(&gpus->parker, json_pack("{ss}", "op", "start"), STEP_TIMEOUT_NS,
                    on_parker_started, gpus);
}

static driver_done on_copied;

static void copy(struct gpu_client *tenant, enum gpu_step step)
{
    bool is_parking = step == GPU_CHECKPOINTING;
    uint64_t bytes = 0;

    if (tenant->is_leaving) { /* The driver could hang on a process that is dying. */
        end(tenant, "it is stopping");
        return;
    }
    tenant->has_loaded = false;
    enter_phase(tenant, is_parking ? ACCOUNT_FREEING : ACCOUNT_ALLOCATING);
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        bytes += tenant->accounts[i].size_bytes;
    tenant->step = step;
    tenant->deadline_ns = NEVER; /* The call has its own. */
    driver_call(&tenant->gpus->parker,
                json_pack("{ss si sb}", "op", is_parking ? "park" : "wake", "pid", tenant->pid,
                          "seek_children", !tenant->gpus->is_by_pid),
                COPY_TIMEOUT_NS + bytes * COPY_TIMEOUT_NS_PER_BYTE, on_copied, tenant);
}

static void on_copied(void *context, json_t *answer, const char *error)
{
    struct gpu_client *tenant = context;
    bool is_busy = json_is_true(json_object_get(answer, "is_busy"));

    tenant->has_no_context = json_is_true(json_object_get(answer, "has_no_context"));
    tenant->is_transient_failure = is_busy || json_is_true(json_object_get(answer, "is_unfit"));
    if (tenant->gpus->can_park)
        tenants_warm_parker(tenant->gpus);
    if (is_busy && ++tenant->lock_tries < LOCK_TRIES_MAX) {
        copy(tenant, GPU_CHECKPOINTING);
    } else if (error) {
        tenant->is_intact = json_is_true(json_object_get(answer, "is_intact"));
        if (tenant->is_intact)
            enter_phase(tenant, ACCOUNT_RESIDENT);
        end(tenant, error);
    } else {
        await_samples(tenant, tenant->step == GPU_CHECKPOINTING ? GPU_VACATING : GPU_RETURNING,
                      STEP_TIMEOUT_NS);
    }
    tenants_proceed(tenant->gpus);
}

static void inspect(struct gpu_client *tenant)
{
    for (unsigned i = 0; i < tenant->gpus->count; i++) {
        if (tenant->accounts[i].has_children) {
            tenant->is_intact = true;
            end(tenant, DRIVER_HAS_CHILDREN);
            return;
        }
    }
    tenant->lock_tries = 0;
    copy(tenant, GPU_CHECKPOINTING);
}

static bool has_gone(const struct gpu_client *tenant)
{
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        if (sits_on(tenant, i) &&
            !accounting_is_freed(&tenant->gpus->devices[i].ledger, &tenant->accounts[i]))
            return false;
    return true;
}

static void correct_figure(struct gpu_client *tenant)
{
    uint64_t most = 0;

    for (unsigned i = 0; i < tenant->gpus->count; i++) {
        uint64_t freed = accounting_freed_bytes(&tenant->gpus->devices[i].ledger, &tenant->accounts[i]);
        if (!freed && tenant->accounts[i].size_bytes)
            return;
        most = units_max(most, freed);
    }
    tenant->is_corrected = most;
    tenant->bytes = most ? most : tenant->bytes;
}

/* Only figures by pid can gainsay a checkpoint that succeeded, or an exit. */
static void vacate(struct gpu_client *tenant, bool is_late)
{
    bool is_by_pid = tenant->gpus->is_by_pid;
    bool is_trusted =
        is_silent(tenant) || (!is_by_pid && (is_late || tenant->step == GPU_VACATING));

    if (is_trusted || has_gone(tenant)) {
        correct_figure(tenant);
        enter_phase(tenant, ACCOUNT_ABSENT);
        end(tenant, NULL);
    } else if (is_late) {
        end(tenant, "the driver still counts its memory as in use");
    }
}

static void await_room(struct gpu_client *tenant, bool is_late)
{
    for (unsigned i = 0; i < tenant->gpus->count; i++) {
        const struct gpu *gpu = &tenant->gpus->devices[i];
        uint64_t needed = tenant->accounts[i].size_bytes;
        uint64_t awaited = 0, free_bytes = gpu->free_bytes;

        if (gpu->fault)
            free_bytes = units_less(gpu->total_bytes, accounting_used_bytes(&gpu->ledger));
        LIST_EACH (other, &tenant->gpus->tenants, struct gpu_client, link)
            if (other->step == GPU_RESTORING || other->step == GPU_RETURNING)
                awaited += units_less(other->accounts[i].size_bytes, other->accounts[i].bytes);
        if (!sits_on(tenant, i) || needed + awaited <= free_bytes)
            continue;

        /* The wait for room runs from when the figures are complete. */
        bool is_unsure = awaited || gpu->fault;
        uint64_t deadline_ns = uv_hrtime() + ROOM_TIMEOUT_NS;
        tenant->deadline_ns = is_unsure ? deadline_ns : units_min(deadline_ns, tenant->deadline_ns);
        if (is_late && !is_unsure) {
            char *error = alloc_format("it needs %s on GPU %u, where %s is free",
                                       units_show_bytes(needed).text, gpu->number,
                                       units_show_bytes(free_bytes).text);
            tenant->is_transient_failure = tenant->is_intact = true;
            end(tenant, error);
            free(error);
        }
        return;
    }
    if (tenant->has_no_context) {
        enter_phase(tenant, ACCOUNT_RESIDENT);
        end(tenant, NULL);
    } else {
        copy(tenant, GPU_RESTORING);
    }
}

/* ---- Steps ---- */

/* For a tenant that has had a sample since its step began, or will get none. */
static void advance(struct gpu_client *tenant, bool is_late)
{
    switch (tenant->step) {
    case GPU_IDLE:
        if (tenant->has_loaded && has_figures(tenant))
            finish_loading(tenant);
        break;
    case GPU_AWAITING_TURN:
        if (tenant == &tenant->gpus->proof.tenant || is_its_turn(tenant)) {
            begin_turn(tenant);
            end(tenant, NULL);
        } else if (!tenant->gpus->proof.is_running) {
            tenant->has_waited_for_turn = true;
        }
        break;
    case GPU_MEASURING:
        measure(tenant, is_late);
        break;
    case GPU_INSPECTING:
        inspect(tenant);
        break;
    case GPU_VACATING:
    case GPU_RELEASING:
        vacate(tenant, is_late);
        break;
    case GPU_AWAITING_ROOM:
        await_room(tenant, is_late);
        break;
    case GPU_RECOVERING:
        copy(tenant, GPU_RESTORING);
        break;
    case GPU_RETURNING:
        enter_phase(tenant, ACCOUNT_RESIDENT);
        end(tenant, NULL);
        break;
    case GPU_CHECKPOINTING:
    case GPU_RESTORING:
    case GPU_ENDED:
    case GPU_RELEASED:
        break;
    }
}

/* Returns whether there was one. A callback may do anything to any tenant, so this is no loop. */
static bool call_one_back(struct gpus *gpus)
{
    LIST_EACH (tenant, &gpus->tenants, struct gpu_client, link) {
        if (tenant->step != GPU_ENDED && tenant->step != GPU_RELEASED)
            continue;
        char *error = tenant->error;
        tenant->error = NULL;
        if (tenant->step == GPU_RELEASED) {
            forget(tenant);
            publish(gpus);
        }
        tenant->step = GPU_IDLE;
        tenant->done(tenant, error);
        free(error);
        return true;
    }
    return false;
}

void tenants_proceed(struct gpus *gpus)
{
    do {
        uint64_t now_ns = uv_hrtime();

        gpus->has_news = false;
        proof_begin_if_due(gpus);
        LIST_EACH (tenant, &gpus->tenants, struct gpu_client, link)
            if (has_figures(tenant) || is_silent(tenant))
                advance(tenant, now_ns >= tenant->deadline_ns);
        publish(gpus);
    } while (call_one_back(gpus));
    gpus_schedule(gpus);
}

static void begin_to_go(struct gpu_client *tenant)
{
    tenant->has_loaded = false;
    if (account_of(tenant)->phase != ACCOUNT_ABSENT)
        enter_phase(tenant, ACCOUNT_FREEING);
}

void tenants_note_work(struct gpus *gpus)
{
    LIST_EACH (tenant, &gpus->tenants, struct gpu_client, link) {
        uint64_t worked_ns = tenant->worked_ns ? tenant->worked_ns(tenant) : 0;

        for (unsigned i = 0; i < gpus->count; i++)
            tenant->accounts[i].is_working = worked_ns >= gpus->begun_before_ns;
        if (tenant->is_leaving && worked_ns != NEVER)
            begin_to_go(tenant);
    }
}

/* ---- Operations ---- */

static void begin(struct gpu_client *tenant, enum gpu_step step, uint64_t timeout_ns,
                  gpu_done *done)
{
    assert(tenant->accounts && (tenant->step == GPU_IDLE || step == GPU_RELEASING));
    tenant->done = done;
    tenant->is_transient_failure = tenant->is_intact = tenant->is_corrected = false;
    tenant->gpus->has_news |= is_silent(tenant);
    await_samples(tenant, step, timeout_ns);
    gpus_schedule(tenant->gpus);
}

void gpu_client_register(struct gpus *gpus, struct gpu_client *tenant, uint64_t gpu_mask,
                const uint64_t *loaded_bytes)
{
    assert(gpus->is_known && gpus->count && gpu_mask);
    *tenant = (struct gpu_client){.gpu_mask = gpu_mask,
                                  .gpus = gpus,
                                  .accounts = alloc_zeroed(gpus->count, sizeof *tenant->accounts),
                                  .deadline_ns = NEVER};
    list_append(&gpus->tenants, &tenant->link);
    for (unsigned i = 0; i < gpus->count; i++) {
        if (!sits_on(tenant, i))
            continue;
        accounting_open(&gpus->devices[i].ledger, &tenant->accounts[i]);
        tenant->accounts[i].is_unmeasured = !loaded_bytes;
        tenant->accounts[i].size_bytes = loaded_bytes ? *loaded_bytes : 0;
    }
    gpus->samples_wanted = gpus->samples_begun + 1;
    gpus_schedule(gpus);
    if (gpus->can_park)
        tenants_warm_parker(gpus);
}

void gpu_client_set_pid(struct gpu_client *tenant, pid_t pid)
{
    tenant->pid = pid;
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        tenant->accounts[i].pid = pid;
}

void tenants_await_turn(struct gpu_client *tenant, gpu_done *done)
{
    list_remove(&tenant->link);
    list_append(&tenant->gpus->tenants, &tenant->link);
    begin(tenant, GPU_AWAITING_TURN, NEVER, done);
}

bool gpu_client_request_turn(struct gpu_client *tenant, gpu_done *done)
{
    proof_begin_if_due(tenant->gpus);

    /* By difference, it needs a sample from before its turn. */
    bool may_begin = tenant->gpus->is_by_pid && is_its_turn(tenant);
    if (may_begin)
        begin_turn(tenant);
    else
        tenants_await_turn(tenant, done);
    return may_begin;
}

void gpu_client_take_over(struct gpu_client *tenant)
{
    begin_turn(tenant);
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        if (sits_on(tenant, i))
            accounting_take_over(&tenant->gpus->devices[i].ledger, &tenant->accounts[i]);
    publish(tenant->gpus);
}

void gpu_client_expedite(struct gpu_client *tenant)
{
    if (tenant->step != GPU_AWAITING_TURN || tenant->is_urgent)
        return;
    tenant->is_urgent = tenant->gpus->has_news = true;
    gpus_schedule(tenant->gpus);
}

void gpu_client_measure(struct gpu_client *tenant, gpu_done *done)
{
    tenant->has_loaded = true;
    begin(tenant, GPU_MEASURING, STEP_TIMEOUT_NS, done);
}

void gpu_client_park(struct gpu_client *tenant, gpu_done *done)
{
    begin(tenant, GPU_INSPECTING, STEP_TIMEOUT_NS, done);
}

void gpu_client_wake(struct gpu_client *tenant, gpu_done *done)
{
    begin(tenant, GPU_AWAITING_ROOM, STEP_TIMEOUT_NS, done);
}

void gpu_client_recover(struct gpu_client *tenant, gpu_done *done)
{
    begin(tenant, GPU_RECOVERING, STEP_TIMEOUT_NS, done);
}

void gpu_client_on_stopping(struct gpu_client *tenant)
{
    tenant->is_leaving = true;
}

void gpu_client_release(struct gpu_client *tenant, gpu_done *done)
{
    driver_forget(&tenant->gpus->parker, tenant);
    tenant->turn_ends_ns = 0;
    begin_to_go(tenant);
    begin(tenant, GPU_RELEASING, tenant->gpus->is_by_pid ? STEP_TIMEOUT_NS : UNSEEN_EXIT_TIMEOUT_NS,
          done);
}

uint64_t gpu_client_held_bytes(const struct gpu_client *tenant)
{
    uint64_t bytes = 0;

    for (unsigned i = 0; tenant->accounts && i < tenant->gpus->count; i++)
        bytes += tenant->accounts[i].bytes;
    return bytes;
}

void tenants_forget_all(struct gpus *gpus)
{
    LIST_EACH (tenant, &gpus->tenants, struct gpu_client, link)
        forget(tenant);
}
