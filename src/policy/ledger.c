#include "policy/ledger.h"

#include "base/alloc.h"
#include "base/units.h"

#include <assert.h>
#include <stdlib.h>

struct ledger_entry {
    struct ledger_process process;
    uint64_t appeared, grew; /* Numbers of samples. Appearing counts as growing. */
};

/* A process that is, or may be, an account's. A claim outlasts its entry only while the account is
 * away or going, which is how the process is known again when it wakes. */
struct ledger_claim {
    pid_t pid;
    uint64_t bytes; /* As last listed, except that it does not shrink during a checkpoint. */
    bool is_listed;
};

static bool is_resident(const struct ledger_account *account)
{
    return account->phase == LEDGER_STARTING || account->phase == LEDGER_RUNNING;
}

static struct ledger_entry *find_entry(struct ledger_entry *entries, size_t count, pid_t pid)
{
    for (size_t i = 0; i < count; i++)
        if (entries[i].process.pid == pid)
            return &entries[i];
    return NULL;
}

/* ---- Claims ---- */

static struct ledger_claim *find_claim(const struct ledger_account *account, pid_t pid)
{
    for (size_t i = 0; i < account->claim_count; i++)
        if (account->claims[i].pid == pid)
            return &account->claims[i];
    return NULL;
}

static void add_claim(struct ledger_account *account, const struct ledger_process *process)
{
    if (find_claim(account, process->pid))
        return;
    account->claims =
        alloc_resize(account->claims, (account->claim_count + 1) * sizeof *account->claims);
    account->claims[account->claim_count++] =
        (struct ledger_claim){process->pid, process->bytes, true};
}

static void drop_claim(struct ledger_account *account, struct ledger_claim *claim)
{
    *claim = account->claims[--account->claim_count];
}

static bool is_claimed(const struct ledger *ledger, pid_t pid)
{
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
        if (find_claim(account, pid))
            return true;
    return false;
}

static size_t count_listed(const struct ledger_account *account)
{
    size_t count = 0;

    for (size_t i = 0; i < account->claim_count; i++)
        count += account->claims[i].is_listed;
    return count;
}

static bool are_rivals(const struct ledger_account *a, const struct ledger_account *b)
{
    for (size_t i = 0; a != b && i < a->claim_count; i++)
        if (a->claims[i].is_listed && find_claim(b, a->claims[i].pid))
            return true;
    return false;
}

static size_t count_rivals(const struct ledger *ledger, const struct ledger_account *account)
{
    size_t count = 0;

    LIST_EACH (other, &ledger->accounts, struct ledger_account, link)
        count += are_rivals(account, other);
    return count;
}

/* Whether there are too few processes to go round, so that its own may be yet to be found. */
static bool is_short(const struct ledger *ledger, const struct ledger_account *account)
{
    size_t wanted = 1;

    LIST_EACH (other, &ledger->accounts, struct ledger_account, link)
        wanted += is_resident(other) && are_rivals(account, other);
    return !account->is_named && account->claim_count < wanted;
}

static void refresh_claims(const struct ledger *ledger, struct ledger_account *account)
{
    for (size_t i = account->claim_count; i-- > 0;) {
        struct ledger_claim *claim = &account->claims[i];
        const struct ledger_entry *entry =
            find_entry(ledger->entries, ledger->entry_count, claim->pid);

        claim->is_listed = entry;
        if (entry && (account->phase != LEDGER_PARKING || entry->process.bytes > claim->bytes))
            claim->bytes = entry->process.bytes;
        if (entry ? account->phase == LEDGER_PARKED : is_resident(account) && !account->may_exit)
            drop_claim(account, claim);
    }
}

static void claim_by_name(const struct ledger *ledger, struct ledger_account *account)
{
    for (size_t i = 0; i < ledger->entry_count; i++) {
        const struct ledger_process *process = &ledger->entries[i].process;

        if (!process->group || (process->pid != account->pid && process->group != account->pid))
            continue;
        if (!account->is_named)
            account->claim_count = 0;
        account->is_named = true;
        add_claim(account, process);
    }
}

/* The strangers that are new in this sample go to everyone who may be waiting for one. */
static void claim_newcomers(struct ledger *ledger)
{
    struct ledger_process *newcomers = alloc_zeroed(ledger->entry_count + 1, sizeof *newcomers);
    size_t count = 0;

    for (size_t i = 0; i < ledger->entry_count; i++) {
        const struct ledger_entry *entry = &ledger->entries[i];
        if (entry->appeared == ledger->samples && !entry->process.group &&
            !is_claimed(ledger, entry->process.pid))
            newcomers[count++] = entry->process;
    }
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link) {
        bool may_be_new = account->phase == LEDGER_RUNNING || account->phase == LEDGER_WAKING;
        bool is_waiting = account->phase == LEDGER_STARTING
                              ? !account->is_named
                              : may_be_new && is_short(ledger, account);
        for (size_t i = 0; is_waiting && i < count; i++)
            add_claim(account, &newcomers[i]);
    }
    free(newcomers);
}

/* One that has started without a newcomer may have been on the GPU already, as a template that
 * became a replica is. The best guess is the youngest stranger to have grown since. Those in the
 * very first sample are older than any process of ours. */
static void claim_forerunner(const struct ledger *ledger, struct ledger_account *account)
{
    const struct ledger_entry *best = NULL;

    for (size_t i = 0; i < ledger->entry_count; i++) {
        const struct ledger_entry *entry = &ledger->entries[i];
        if (!entry->process.group && entry->appeared > 1 && entry->grew > account->opened &&
            (!best || entry->appeared > best->appeared) && !is_claimed(ledger, entry->process.pid))
            best = entry;
    }
    if (best)
        add_claim(account, &best->process);
}

/* Failing that, it is found out by what vanishes as it parks. */
static void claim_vanished(struct ledger *ledger, const struct ledger_process *process)
{
    if (process->group || is_claimed(ledger, process->pid))
        return;
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
        if (account->phase == LEDGER_PARKING && is_short(ledger, account))
            add_claim(account, process);
}

/* One that has started and has a single claim owns that process, if its rivals have others. */
static void settle_sole_claim(struct ledger *ledger, const struct ledger_account *owner)
{
    if (owner->phase != LEDGER_RUNNING || owner->claim_count != 1)
        return;
    LIST_EACH (other, &ledger->accounts, struct ledger_account, link) {
        struct ledger_claim *claim = find_claim(other, owner->claims[0].pid);
        if (claim && other->claim_count > 1 && !other->is_named)
            drop_claim(other, claim);
    }
}

static int largest_first(const void *a, const void *b)
{
    const struct ledger_claim *left = a, *right = b;
    return (left->bytes < right->bytes) - (left->bytes > right->bytes);
}

/* The most that can be its own among the claims that are listed, or that are not, if each of
 * `rivals` has one of them. */
static uint64_t largest_share(struct ledger_account *account, bool is_listed, size_t rivals)
{
    size_t count = count_listed(account);
    uint64_t bytes = 0;

    if (!is_listed)
        count = account->claim_count - count;
    if (!count)
        return 0;
    qsort(account->claims, account->claim_count, sizeof *account->claims, largest_first);
    for (size_t i = 0, left = count > rivals ? count - rivals : 1; left; i++) {
        if (account->claims[i].is_listed == is_listed) {
            bytes += account->claims[i].bytes;
            left--;
        }
    }
    return bytes;
}

static void charge(const struct ledger *ledger, struct ledger_account *account)
{
    uint64_t bytes = largest_share(account, true, count_rivals(ledger, account));
    bool is_blind = !bytes && (!ledger->has_sizes || count_listed(account));

    /* One that is away has no entry to judge by. */
    if (is_resident(account) && account->is_blind != is_blind) {
        account->is_blind = is_blind;
        account->bytes = 0;
    }
    if (!account->is_blind)
        account->bytes = bytes;
}

/* ---- Blind accounts ---- */

/* What the unlisted memory would be, had nothing changed. */
static uint64_t expected_bytes(const struct ledger *ledger)
{
    uint64_t bytes = ledger->unlisted_foreign_bytes;

    LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
        bytes += account->is_blind ? account->bytes : 0;
    return bytes;
}

static bool any_blind(const struct ledger *ledger, enum ledger_phase phase,
                      const struct ledger_account *except)
{
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
        if (account != except && account->is_blind && account->phase == phase)
            return true;
    return false;
}

static bool takes_growth(const struct ledger_account *account)
{
    return account->is_blind && is_resident(account) && account->is_in_wave;
}

/* Raises the smallest of the wave first, since replicas that start together tend to be alike and
 * to allocate one after another. Returns what is left, which is all of it if there is no wave. */
static uint64_t level_up(struct ledger *ledger, uint64_t bytes)
{
    while (bytes) {
        uint64_t lowest = UINT64_MAX, next = UINT64_MAX, count = 0;

        LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
            if (takes_growth(account))
                lowest = units_min(lowest, account->bytes);
        LIST_EACH (account, &ledger->accounts, struct ledger_account, link) {
            if (takes_growth(account) && account->bytes == lowest)
                count++;
            else if (takes_growth(account))
                next = units_min(next, account->bytes);
        }
        if (!count)
            break;

        uint64_t step = units_min(next - lowest, units_max(bytes / count, 1));
        LIST_EACH (account, &ledger->accounts, struct ledger_account, link) {
            if (takes_growth(account) && account->bytes == lowest) {
                account->bytes += units_min(step, bytes);
                bytes = units_less(bytes, step);
            }
        }
    }
    return bytes;
}

static void share_growth(struct ledger *ledger, uint64_t bytes)
{
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link) {
        if (account->is_blind && account->phase == LEDGER_WAKING) {
            uint64_t part = units_min(bytes, units_less(account->held_bytes, account->bytes));
            account->bytes += part;
            bytes -= part;
        }
    }
    ledger->unlisted_foreign_bytes += level_up(ledger, bytes);
}

static void take_from(uint64_t *holding, uint64_t *bytes)
{
    uint64_t part = units_min(*holding, *bytes);

    *holding -= part;
    *bytes -= part;
}

static void share_shrinkage(struct ledger *ledger, uint64_t bytes)
{
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
        if (account->is_blind && account->phase == LEDGER_LEAVING)
            take_from(&account->bytes, &bytes);
    if (any_blind(ledger, LEDGER_PARKING, NULL))
        return; /* The rest is left for freed_bytes() to find. */
    take_from(&ledger->unlisted_foreign_bytes, &bytes);
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
        if (account->is_blind)
            take_from(&account->bytes, &bytes);
}

static void charge_blind(struct ledger *ledger, bool follows_gap)
{
    uint64_t expected = expected_bytes(ledger);
    bool has_wave = any_blind(ledger, LEDGER_STARTING, NULL);

    /* One that has started with nothing will load on its first request. */
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
        account->is_in_wave = account->phase == LEDGER_STARTING || !account->bytes ||
                              (has_wave && account->is_in_wave);
    if (ledger->unlisted_bytes < expected)
        share_shrinkage(ledger, expected - ledger->unlisted_bytes);
    else if (follows_gap)
        ledger->unlisted_foreign_bytes += ledger->unlisted_bytes - expected;
    else
        share_growth(ledger, ledger->unlisted_bytes - expected);
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
        account->is_in_wave &= has_wave;
}

/* ---- The books ---- */

/* What no one claims; and if guesses overlap so that a process is in no one's share, that too. */
static uint64_t count_foreign(const struct ledger *ledger)
{
    uint64_t unclaimed = units_min(ledger->unlisted_foreign_bytes, ledger->unlisted_bytes);
    uint64_t uncharged = ledger->unlisted_bytes;

    for (size_t i = 0; i < ledger->entry_count; i++) {
        const struct ledger_process *process = &ledger->entries[i].process;
        unclaimed += is_claimed(ledger, process->pid) ? 0 : process->bytes;
        uncharged += process->bytes;
    }
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
        uncharged = units_less(uncharged, account->bytes);
    return units_max(unclaimed, uncharged);
}

static void balance(struct ledger *ledger, bool follows_gap)
{
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link) {
        refresh_claims(ledger, account);
        claim_by_name(ledger, account);
        if (account->phase == LEDGER_RUNNING && is_short(ledger, account))
            claim_forerunner(ledger, account);
    }
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
        settle_sole_claim(ledger, account);
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
        charge(ledger, account);
    charge_blind(ledger, follows_gap);

    ledger->foreign_bytes = count_foreign(ledger);
}

static void replace_entries(struct ledger *ledger, const struct ledger_sample *sample)
{
    struct ledger_entry *entries = alloc_zeroed(sample->count + 1, sizeof *entries);
    size_t count = 0;

    ledger->unlisted_bytes = sample->used_bytes;
    for (size_t i = 0; i < sample->count; i++) {
        struct ledger_process process = sample->processes[i];
        const struct ledger_entry *old =
            find_entry(ledger->entries, ledger->entry_count, process.pid);

        if (find_entry(entries, count, process.pid))
            continue;
        entries[count++] = (struct ledger_entry){
            .process = process,
            .appeared = old ? old->appeared : ledger->samples,
            .grew = old && process.bytes <= old->process.bytes ? old->grew : ledger->samples,
        };
        ledger->unlisted_bytes = units_less(ledger->unlisted_bytes, process.bytes);
        ledger->has_sizes |= process.bytes > 0;
    }
    for (size_t i = 0; i < ledger->entry_count; i++)
        if (!find_entry(entries, count, ledger->entries[i].process.pid))
            claim_vanished(ledger, &ledger->entries[i].process);
    free(ledger->entries);
    ledger->entries = entries;
    ledger->entry_count = count;
}

void ledger_update(struct ledger *ledger, const struct ledger_sample *sample)
{
    ledger->samples++;
    replace_entries(ledger, sample);
    LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
        refresh_claims(ledger, account);
    if (!sample->follows_gap)
        claim_newcomers(ledger);
    balance(ledger, sample->follows_gap);
}

/* What a checkpoint that has just ended gave back, or the estimate where that cannot be seen. */
static uint64_t freed_bytes(const struct ledger *ledger, struct ledger_account *account)
{
    uint64_t bytes = 0;

    if (!account->is_blind)
        bytes = largest_share(account, false, account->is_named ? 0 : SIZE_MAX);
    else if (!any_blind(ledger, LEDGER_STARTING, NULL) && !any_blind(ledger, LEDGER_WAKING, NULL) &&
             !any_blind(ledger, LEDGER_PARKING, account))
        bytes = units_less(expected_bytes(ledger), ledger->unlisted_bytes);
    return bytes ? bytes : account->held_bytes;
}

void ledger_enter(struct ledger *ledger, struct ledger_account *account, enum ledger_phase phase)
{
    if (phase == LEDGER_PARKING || phase == LEDGER_LEAVING)
        account->held_bytes = account->bytes;
    if (phase == LEDGER_PARKED) {
        account->held_bytes = freed_bytes(ledger, account);
        account->bytes = 0;
    }
    account->phase = phase;
    balance(ledger, false);
}

void ledger_open(struct ledger *ledger, struct ledger_account *account, pid_t pid)
{
    *account = (struct ledger_account){.pid = pid, .opened = ledger->samples};
    list_append(&ledger->accounts, &account->link);
    balance(ledger, false);
}

void ledger_identify(struct ledger *ledger, struct ledger_account *account, pid_t pid)
{
    account->pid = pid;
    balance(ledger, false);
}

void ledger_expect_exit(struct ledger_account *account)
{
    account->may_exit = true;
}

void ledger_close(struct ledger *ledger, struct ledger_account *account)
{
    list_remove(&account->link);
    free(account->claims);
    balance(ledger, false);
}

bool ledger_is_guess(const struct ledger *ledger, const struct ledger_account *account)
{
    return !account->is_named && (account->claim_count > 1 || count_rivals(ledger, account));
}

uint64_t ledger_revised_bytes(struct ledger_account *account)
{
    return !account->is_named && count_listed(account) ? largest_share(account, false, SIZE_MAX)
                                                       : 0;
}

bool ledger_has_children(const struct ledger *ledger, const struct ledger_account *account)
{
    if (account->is_named)
        return account->claim_count > (find_claim(account, account->pid) ? 1 : 0);
    return account->claim_count > 1 + count_rivals(ledger, account);
}

bool ledger_is_vacated(const struct ledger *ledger, const struct ledger_account *account)
{
    size_t listed = count_listed(account), staying = 0;
    bool is_parking = account->phase == LEDGER_PARKING, has_company = false;

    /* A blind figure is rough, and a process gives up its memory all at once. */
    if (account->is_blind)
        return is_parking || account->bytes <= account->held_bytes / 2;
    if (account->is_named || !listed)
        return !listed;

    /* What is left may all be its rivals'. Otherwise one of its claims must have vanished, which
     * proves nothing while a rival is going too. */
    LIST_EACH (other, &ledger->accounts, struct ledger_account, link) {
        if (are_rivals(account, other)) {
            staying += other->phase == LEDGER_RUNNING;
            has_company |= other->phase == LEDGER_PARKING || other->phase == LEDGER_LEAVING;
        }
    }
    return listed <= staying || (listed < account->claim_count && (is_parking || !has_company));
}

uint64_t ledger_awaited_bytes(const struct ledger *ledger)
{
    uint64_t bytes = 0;

    LIST_EACH (account, &ledger->accounts, struct ledger_account, link)
        if (account->phase == LEDGER_WAKING)
            bytes += units_less(account->held_bytes, account->is_named ? account->bytes : 0);
    return bytes;
}

void ledger_init(struct ledger *ledger)
{
    *ledger = (struct ledger){0};
    list_init(&ledger->accounts);
}

void ledger_fini(struct ledger *ledger)
{
    assert(list_empty(&ledger->accounts));
    free(ledger->entries);
}
