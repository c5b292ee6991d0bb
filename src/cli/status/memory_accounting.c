#include "cli/status/memory_accounting.h"

#include "base/alloc.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/common/field.h"
#include "machine/family.h"

#include <stdlib.h>
#include <string.h>

/* Where a process's memory is entered. Both are rows of the report, and may be the same one. */
struct account {
    json_t *own, *shared;
    json_int_t source; /* The pid that the process was forked from, or 0. */
};

struct tally {
    struct family family;
    struct account *accounts; /* One for each member. */
    json_t *deployments, *templates, *hotdesk, *other, *total, *unreadable;
};

static const char *const kind_keys[FAMILY_KINDS] = {[FAMILY_LIBRARIES] = "libraries_bytes",
                                                    [FAMILY_WEIGHTS] = "weights_bytes",
                                                    [FAMILY_HEAP] = "heap_bytes"};

static void add(json_t *row, const char *key, uint64_t bytes)
{
    json_object_set_new(row, key, json_integer(field_integer(row, key) + (json_int_t)bytes));
}

static void add_kinds(json_t *row, const uint64_t bytes[static FAMILY_KINDS])
{
    for (size_t kind = 0; kind < FAMILY_KINDS; kind++)
        add(row, kind_keys[kind], bytes[kind]);
    for (size_t kind = 0; kind < FAMILY_KINDS; kind++)
        add(row, "host_bytes", bytes[kind]);
}

/* Gives `row` its figures, all 0, and returns it. */
static json_t *with_figures(json_t *row)
{
    add_kinds(row, (uint64_t[FAMILY_KINDS]){0});
    return row;
}

/* NULL if the process has gone since the server named it, or was never known. */
static struct account *find_account(const struct tally *tally, json_int_t pid)
{
    for (size_t i = 0; i < tally->family.count; i++)
        if (tally->family.members[i].pid == pid)
            return &tally->accounts[i];
    return NULL;
}

/* ---- The processes that the server names ---- */

static void open_replica(struct tally *tally, json_t *deployment, json_t *replica)
{
    struct account *account = find_account(tally, field_integer(replica, "pid"));

    if (!account)
        return;
    if (!account->own) {
        account->own = with_figures(json_pack("{s[] ss s[]}", "numbers", "state",
                                              field_text(replica, "state", ""), "pids"));
        account->shared = json_object_get(deployment, "shared");
        json_array_append_new(json_object_get(deployment, "replicas"), account->own);
    }
    json_array_append(json_object_get(account->own, "numbers"), json_object_get(replica, "number"));

    /* The driver knows only processes, so replicas that share one each have the figure of all. */
    json_int_t more =
        field_integer(replica, "gpu_bytes") - field_integer(account->own, "gpu_bytes");
    add(account->own, "gpu_bytes", more > 0 ? (uint64_t)more : 0);
    add(tally->total, "gpu_bytes", more > 0 ? (uint64_t)more : 0);
}

static void open_template(struct tally *tally, json_int_t pid, json_t *deployment)
{
    struct account *account = find_account(tally, pid);

    if (!account)
        return;
    if (!account->own) {
        account->own = account->shared =
            with_figures(json_pack("{s[] s[]}", "deployments", "pids"));
        json_array_append_new(tally->templates, account->own);
    }
    json_array_append_new(json_object_get(account->own, "deployments"),
                          json_sprintf("%s/%s", field_text(deployment, "app", ""),
                                       field_text(deployment, "name", "")));
}

/* Each of a deployment's templates is forked from the last, and its replicas from the last of all.
 */
static void note_sources(struct tally *tally, json_t *described)
{
    json_int_t source = 0;
    json_t *each;
    size_t index;

    if (field_text(described, "not_forked_because", NULL))
        return;
    json_array_foreach (json_object_get(described, "template_pids"), index, each) {
        struct account *account = find_account(tally, json_integer_value(each));
        if (account) {
            account->source = source;
            source = json_integer_value(each);
        }
    }
    json_array_foreach (json_object_get(described, "replicas"), index, each) {
        struct account *account = find_account(tally, field_integer(each, "pid"));
        if (account)
            account->source = source;
    }
}

static void open_deployment(struct tally *tally, json_t *app, json_t *described)
{
    json_t *deployment = json_pack("{ss ss ss? so s[]}", "app", field_text(app, "name", ""), "name",
                                   field_text(described, "name", ""), "not_forked_because",
                                   field_text(described, "not_forked_because", NULL), "shared",
                                   with_figures(json_object()), "replicas");
    json_t *replica, *pid;
    size_t index;

    json_array_append_new(tally->deployments, deployment);
    json_array_foreach (json_object_get(described, "replicas"), index, replica)
        open_replica(tally, deployment, replica);
    json_array_foreach (json_object_get(described, "template_pids"), index, pid)
        open_template(tally, json_integer_value(pid), deployment);
    note_sources(tally, described);
}

/* ---- The rest ---- */

/* A process belongs with its parent. An orphan has the keeper for one, but is still in the process
 * group of the replica that started it, unless it has left that too. */
static struct account inherit(const struct tally *tally, const struct family_member *member)
{
    const struct account *parent = &tally->accounts[member->parent];
    const struct account *leader = find_account(tally, member->group);

    if (parent->own && parent->own != tally->hotdesk)
        return *parent;
    if (member->is_same_program)
        return (struct account){tally->hotdesk, tally->hotdesk};
    if (leader && leader->own && leader->own != tally->hotdesk)
        return *leader;
    return (struct account){tally->other, tally->other};
}

static void take_off_inherited(const struct family *family, json_int_t source,
                               uint64_t bytes[static FAMILY_KINDS])
{
    for (size_t i = 0; i < family->count; i++)
        for (size_t kind = 0; family->members[i].pid == source && kind < FAMILY_KINDS; kind++)
            bytes[kind] = units_less(bytes[kind], family->members[i].own_bytes[kind]);
}

static void enter(struct tally *tally, const struct family_member *member, struct account *account)
{
    uint64_t own_bytes[FAMILY_KINDS];

    memcpy(own_bytes, member->own_bytes, sizeof own_bytes);
    if (tally->family.is_estimate)
        take_off_inherited(&tally->family, account->source, own_bytes);
    if (!account->own)
        *account = inherit(tally, member);
    else if (account->own != account->shared)
        add(account->own, "rss_bytes", member->rss_bytes);

    json_array_append_new(json_object_get(account->own, "pids"), json_integer(member->pid));
    if (member->is_unreadable)
        json_array_append_new(tally->unreadable, json_integer(member->pid));
    add_kinds(account->own, own_bytes);
    add_kinds(account->shared, member->shared_bytes);
    add_kinds(tally->total, own_bytes);
    add_kinds(tally->total, member->shared_bytes);
}

json_t *memory_accounting_report(json_t *status)
{
    struct tally tally;
    json_t *app, *deployment;
    size_t index, inner;

    int error = family_init(&tally.family, (pid_t)field_integer(status, "pid"));
    if (error) {
        log_error("cannot read the memory of the server, which has pid %lld: %s. Run this as its "
                  "user, and in its container if it has one",
                  field_integer(status, "pid"), strerror(-error));
        return NULL;
    }
    tally.accounts = alloc_zeroed(tally.family.count, sizeof *tally.accounts);
    tally.deployments = json_array();
    tally.templates = json_array();
    tally.hotdesk = with_figures(json_pack("{s[]}", "pids"));
    tally.other = with_figures(json_pack("{s[]}", "pids"));
    tally.total = with_figures(json_object());
    tally.unreadable = json_array();
    add(tally.total, "gpu_bytes", 0);

    json_array_foreach (json_object_get(status, "apps"), index, app)
        json_array_foreach (json_object_get(app, "deployments"), inner, deployment)
            open_deployment(&tally, app, deployment);
    for (size_t i = 0; i < tally.family.count; i++)
        enter(&tally, &tally.family.members[i], &tally.accounts[i]);

    free(tally.accounts);
    family_fini(&tally.family);
    return json_pack("{so so so so so so sO?}", "deployments", tally.deployments, "templates",
                     tally.templates, "hotdesk", tally.hotdesk, "other", tally.other, "total",
                     tally.total, "unreadable_pids", tally.unreadable, "budget",
                     json_object_get(status, "memory_budget"));
}
