#include "policy/memory/gpu_accounting.h"

#include "base/units.h"

static bool is_moving(const struct gpu_account *account)
{
    return account->phase == ACCOUNT_ALLOCATING || account->phase == ACCOUNT_FREEING;
}

static bool has_company(const struct gpu_accounting *ledger, const struct gpu_account *account)
{
    LIST_EACH (other, &ledger->accounts, struct gpu_account, link)
        if (other != account && is_moving(other))
            return true;
    return false;
}

uint64_t accounting_used_bytes(const struct gpu_accounting *ledger)
{
    uint64_t bytes = ledger->foreign_bytes;

    LIST_EACH (account, &ledger->accounts, struct gpu_account, link)
        bytes += account->bytes;
    return bytes;
}

/* ---- By pid ---- */

static bool owns(const struct gpu_account *account, const struct accounting_process *process)
{
    return process->group && process->bytes &&
           (process->pid == account->pid || process->group == account->pid);
}

/* The driver need not list a process while it copies or frees that process's memory. Those bytes
 * must not turn foreign, or the planner would refuse requests for want of room. */
static void charge_by_pid(struct gpu_accounting *ledger, const struct accounting_sample *sample)
{
    uint64_t foreign = sample->used_bytes, unlisted = 0;

    LIST_EACH (account, &ledger->accounts, struct gpu_account, link) {
        bool may_hold_some = account->bytes || is_moving(account);

        account->bytes = 0;
        account->has_children = false;
        for (size_t i = 0; i < sample->count; i++) {
            if (owns(account, &sample->processes[i])) {
                account->bytes += sample->processes[i].bytes;
                account->has_children |= sample->processes[i].pid != account->pid;
            }
        }
        foreign = units_less(foreign, account->bytes);
        if (account->bytes)
            account->listed_bytes = account->bytes;
        else if (may_hold_some)
            unlisted += account->listed_bytes;
    }
    uint64_t growth = units_less(foreign, ledger->foreign_bytes);
    ledger->foreign_bytes = foreign - units_min(growth, unlisted);
}

/* ---- By difference ---- */

/* Who may have caused a change. */
enum cause { CAUSE_EXPECTED, CAUSE_UNMEASURED, CAUSE_COMING, CAUSE_WORKING, CAUSE_ANYONE };

/* How much of a change this account can answer for. */
static uint64_t capacity(const struct gpu_account *account, enum cause cause, bool is_growth)
{
    uint64_t all = is_growth ? UINT64_MAX : account->bytes;

    switch (cause) {
    case CAUSE_EXPECTED:
        if (is_growth)
            return is_moving(account) ? units_less(account->size_bytes, account->bytes) : 0;
        return account->phase == ACCOUNT_FREEING ? all : 0;
    case CAUSE_UNMEASURED:
        return account->phase == ACCOUNT_ALLOCATING && account->is_unmeasured ? all : 0;
    case CAUSE_COMING:
        return account->phase == ACCOUNT_ALLOCATING ? all : 0;
    case CAUSE_WORKING:
        return account->phase == ACCOUNT_RESIDENT && account->is_working ? all : 0;
    case CAUSE_ANYONE:
        break;
    }
    return all;
}

/* Shares a change evenly within each cause, from `first` to `last`. Returns what is left. */
static uint64_t share(struct gpu_accounting *ledger, uint64_t bytes, bool is_growth,
                      enum cause first, enum cause last)
{
    for (enum cause cause = first; bytes && cause <= last;) {
        uint64_t count = 0;

        LIST_EACH (account, &ledger->accounts, struct gpu_account, link)
            count += capacity(account, cause, is_growth) > 0;
        if (!count) {
            cause++;
            continue;
        }
        uint64_t each = units_max(bytes / count, 1);
        LIST_EACH (account, &ledger->accounts, struct gpu_account, link) {
            uint64_t part = units_min(units_min(each, bytes), capacity(account, cause, is_growth));
            account->bytes = is_growth ? account->bytes + part : account->bytes - part;
            bytes -= part;
        }
    }
    return bytes;
}

static void grow(struct gpu_accounting *ledger, uint64_t bytes)
{
    ledger->foreign_bytes += share(ledger, bytes, true, CAUSE_EXPECTED, CAUSE_WORKING);
}

static void shrink(struct gpu_accounting *ledger, uint64_t bytes)
{
    struct gpu_account *alone = NULL;

    LIST_EACH (account, &ledger->accounts, struct gpu_account, link)
        if (account->phase == ACCOUNT_FREEING && account->frees_alone)
            alone = account;
    bytes = share(ledger, bytes, false, CAUSE_EXPECTED, alone ? CAUSE_EXPECTED : CAUSE_WORKING);
    if (alone) /* It had more than it was charged with. */
        alone->size_bytes += bytes;

    uint64_t foreign = units_min(bytes, ledger->foreign_bytes);
    ledger->foreign_bytes -= foreign;
    share(ledger, bytes - foreign, false, CAUSE_ANYONE, CAUSE_ANYONE);
}

/* Tenants that move together may have been charged with each other's bytes. One that has come, and
 * whose size is known, settles up with the rest. */
static void settle(struct gpu_accounting *ledger, struct gpu_account *account)
{
    uint64_t lack = units_less(account->size_bytes, account->bytes);
    uint64_t surplus = units_less(account->bytes, account->size_bytes);

    account->bytes += lack - share(ledger, lack, false, CAUSE_EXPECTED, CAUSE_COMING);
    account->bytes -= surplus - share(ledger, surplus, true, CAUSE_EXPECTED, CAUSE_COMING);
}

/* ---- The books ---- */

void accounting_update(struct gpu_accounting *ledger, const struct accounting_sample *sample)
{
    uint64_t before = accounting_used_bytes(ledger);

    LIST_EACH (account, &ledger->accounts, struct gpu_account, link)
        for (size_t i = 0; i < sample->count; i++)
            ledger->is_by_pid |= owns(account, &sample->processes[i]);
    if (ledger->is_by_pid)
        charge_by_pid(ledger, sample);
    else if (sample->used_bytes > before)
        grow(ledger, sample->used_bytes - before);
    else
        shrink(ledger, before - sample->used_bytes);
    ledger->least_foreign_bytes = units_min(ledger->least_foreign_bytes, ledger->foreign_bytes);
    ledger->is_stale = false;
}

void accounting_enter(struct gpu_accounting *ledger, struct gpu_account *account,
                      enum account_phase phase)
{
    uint64_t freed = accounting_freed_bytes(ledger, account), left = account->bytes;
    bool was_present = account->phase == ACCOUNT_RESIDENT;

    if (phase == account->phase)
        return;
    account->phase = phase;
    LIST_EACH (other, &ledger->accounts, struct gpu_account, link)
        other->frees_alone &= !is_moving(account);

    switch (phase) {
    case ACCOUNT_ABSENT:
        account->size_bytes = freed ? freed : account->size_bytes;
        account->bytes = 0;
        if (!ledger->is_stale)
            grow(ledger, left); /* It is still in use, so it was another's. */
        break;
    case ACCOUNT_ALLOCATING:
        break;
    case ACCOUNT_RESIDENT:
        if (ledger->is_stale)
            account->bytes = units_max(account->bytes, account->size_bytes);
        else if (!ledger->is_by_pid && !account->is_unmeasured)
            settle(ledger, account);
        account->is_unmeasured = false;
        break;
    case ACCOUNT_FREEING:
        account->size_bytes = account->bytes;
        account->frees_alone = was_present && !has_company(ledger, account);
        break;
    }
}

void accounting_take_over(struct gpu_accounting *ledger, struct gpu_account *account)
{
    uint64_t bytes = units_less(ledger->foreign_bytes, ledger->least_foreign_bytes);

    if (ledger->is_by_pid)
        return;
    account->bytes += bytes;
    ledger->foreign_bytes -= bytes;
}

bool accounting_is_freed(const struct gpu_accounting *ledger, const struct gpu_account *account)
{
    /* A process gives up its memory all at once, and another's coming can hide that. */
    return !account->bytes ||
           (!ledger->is_by_pid && (account->bytes < account->size_bytes || !account->frees_alone));
}

uint64_t accounting_freed_bytes(const struct gpu_accounting *ledger,
                                const struct gpu_account *account)
{
    if (ledger->is_by_pid || ledger->is_stale || account->phase != ACCOUNT_FREEING ||
        !account->frees_alone)
        return 0;
    return units_less(account->size_bytes, account->bytes);
}

void accounting_open(struct gpu_accounting *ledger, struct gpu_account *account)
{
    *account = (struct gpu_account){0};
    list_append(&ledger->accounts, &account->link);
}

void accounting_close(struct gpu_accounting *ledger, struct gpu_account *account)
{
    accounting_enter(ledger, account, ACCOUNT_ABSENT);
    list_remove(&account->link);
}

void accounting_init(struct gpu_accounting *ledger)
{
    *ledger = (struct gpu_accounting){.least_foreign_bytes = UINT64_MAX};
    list_init(&ledger->accounts);
}
