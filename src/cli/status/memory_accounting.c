#include "cli/status/memory_accounting.h"

#include "base/alloc.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/common/field.h"
#include "machine/family.h"

#include <stdlib.h>
#include <string.h>

/* The rows of the report that a process's own and shared pages go to. They may be the same row. */
struct charge {
    json_t *own, *shared;
    json_int_t source; /* The pid that the process was forked from, or 0. */
};

struct accounting {
    struct family family;
    struct charge *charges; /* One for each process, in the same order. */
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

/* Sets each of `row`'s byte counts to 0, and returns it. */
static json_t *with_figures(json_t *row)
{
    add_kinds(row, (uint64_t[FAMILY_KINDS]){0});
    return row;
}

/* Returns NULL if the process has exited since /status listed it, or had no pid yet. */
static struct charge *find_charge(const struct accounting *accounting, json_int_t pid)
{
    for (size_t i = 0; i < accounting->family.count; i++)
        if (accounting->family.members[i].pid == pid)
            return &accounting->charges[i];
    return NULL;
}

/* ---- Rows for the processes that /status lists ---- */

static void add_replica(struct accounting *accounting, json_t *deployment, json_t *replica)
{
    struct charge *charge = find_charge(accounting, field_integer(replica, "pid"));

    if (!charge)
        return;
    if (!charge->own) {
        charge->own = with_figures(json_pack("{s[] ss s[]}", "numbers", "state",
                                             field_text(replica, "state", ""), "pids"));
        charge->shared = json_object_get(deployment, "shared");
        json_array_append_new(json_object_get(deployment, "replicas"), charge->own);
    }
    json_array_append(json_object_get(charge->own, "numbers"), json_object_get(replica, "number"));

    /* Replicas that share a process each report its whole GPU memory, so count that only once. */
    json_int_t more = field_integer(replica, "gpu_bytes") - field_integer(charge->own, "gpu_bytes");
    add(charge->own, "gpu_bytes", more > 0 ? (uint64_t)more : 0);
    add(accounting->total, "gpu_bytes", more > 0 ? (uint64_t)more : 0);
}

static void add_template(struct accounting *accounting, json_int_t pid, json_t *deployment)
{
    struct charge *charge = find_charge(accounting, pid);

    if (!charge)
        return;
    if (!charge->own) {
        charge->own = charge->shared = with_figures(json_pack("{s[] s[]}", "deployments", "pids"));
        json_array_append_new(accounting->templates, charge->own);
    }
    json_array_append_new(json_object_get(charge->own, "deployments"),
                          json_sprintf("%s/%s", field_text(deployment, "app", ""),
                                       field_text(deployment, "name", "")));
}

/* Records what each process was forked from: a template from the one listed before it, and a
 * replica from the last template. */
static void record_sources(struct accounting *accounting, json_t *described)
{
    json_int_t source = 0;

    if (field_text(described, "not_forked_because", NULL))
        return;
    FIELD_EACH (each, described, "template_pids") {
        struct charge *charge = find_charge(accounting, json_integer_value(each));
        if (charge) {
            charge->source = source;
            source = json_integer_value(each);
        }
    }
    FIELD_EACH (each, described, "replicas") {
        struct charge *charge = find_charge(accounting, field_integer(each, "pid"));
        if (charge)
            charge->source = source;
    }
}

static void add_deployment(struct accounting *accounting, json_t *app, json_t *described)
{
    json_t *deployment = json_pack("{ss ss ss? so s[]}", "app", field_text(app, "name", ""), "name",
                                   field_text(described, "name", ""), "not_forked_because",
                                   field_text(described, "not_forked_because", NULL), "shared",
                                   with_figures(json_object()), "replicas");

    json_array_append_new(accounting->deployments, deployment);
    FIELD_EACH (replica, described, "replicas")
        add_replica(accounting, deployment, replica);
    FIELD_EACH (pid, described, "template_pids")
        add_template(accounting, json_integer_value(pid), deployment);
    record_sources(accounting, described);
}

/* ---- Charging each process ---- */

/* Charges an unlisted process like its parent. An orphan's parent is the supervisor, but it is
 * usually still in the process group of the replica that started it. */
static struct charge inherit(const struct accounting *accounting,
                             const struct family_member *member)
{
    const struct charge *parent = &accounting->charges[member->parent];
    const struct charge *leader = find_charge(accounting, member->group);

    if (parent->own && parent->own != accounting->hotdesk)
        return *parent;
    if (member->is_same_program)
        return (struct charge){accounting->hotdesk, accounting->hotdesk};
    if (leader && leader->own && leader->own != accounting->hotdesk)
        return *leader;
    return (struct charge){accounting->other, accounting->other};
}

/* Where sharing cannot be measured, a fork's own pages seem to include those of its source. */
static void subtract_inherited(const struct family *family, json_int_t source,
                               uint64_t bytes[static FAMILY_KINDS])
{
    for (size_t i = 0; i < family->count; i++)
        for (size_t kind = 0; family->members[i].pid == source && kind < FAMILY_KINDS; kind++)
            bytes[kind] = units_less(bytes[kind], family->members[i].own_bytes[kind]);
}

static void charge_process(struct accounting *accounting, const struct family_member *member,
                           struct charge *charge)
{
    uint64_t own_bytes[FAMILY_KINDS];

    memcpy(own_bytes, member->own_bytes, sizeof own_bytes);
    if (accounting->family.is_estimate)
        subtract_inherited(&accounting->family, charge->source, own_bytes);
    if (!charge->own)
        *charge = inherit(accounting, member);
    else if (charge->own != charge->shared)
        add(charge->own, "rss_bytes", member->rss_bytes);

    json_array_append_new(json_object_get(charge->own, "pids"), json_integer(member->pid));
    if (member->is_unreadable)
        json_array_append_new(accounting->unreadable, json_integer(member->pid));
    add_kinds(charge->own, own_bytes);
    add_kinds(charge->shared, member->shared_bytes);
    add_kinds(accounting->total, own_bytes);
    add_kinds(accounting->total, member->shared_bytes);
}

json_t *memory_accounting_report(json_t *status)
{
    struct accounting accounting;

    int error = family_init(&accounting.family, (pid_t)field_integer(status, "pid"));
    if (error) {
        log_error("cannot read the memory of the server, which has pid %lld: %s. Run this as its "
                  "user, and in its container if it has one",
                  field_integer(status, "pid"), strerror(-error));
        return NULL;
    }
    accounting.charges = alloc_zeroed(accounting.family.count, sizeof *accounting.charges);
    accounting.deployments = json_array();
    accounting.templates = json_array();
    accounting.hotdesk = with_figures(json_pack("{s[]}", "pids"));
    accounting.other = with_figures(json_pack("{s[]}", "pids"));
    accounting.total = with_figures(json_object());
    accounting.unreadable = json_array();
    add(accounting.total, "gpu_bytes", 0);

    FIELD_EACH (app, status, "apps")
        FIELD_EACH (deployment, app, "deployments")
            add_deployment(&accounting, app, deployment);
    for (size_t i = 0; i < accounting.family.count; i++)
        charge_process(&accounting, &accounting.family.members[i], &accounting.charges[i]);

    free(accounting.charges);
    family_fini(&accounting.family);
    return json_pack("{so so so so so so sO?}", "deployments", accounting.deployments, "templates",
                     accounting.templates, "hotdesk", accounting.hotdesk, "other", accounting.other,
                     "total", accounting.total, "unreadable_pids", accounting.unreadable, "budget",
                     json_object_get(status, "memory_budget"));
}
