#include "plain_schedulers.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum { APPS_MAX = 64 };

struct app {
    struct plan_deployment *planned;
    struct plan_replica *replica; /* NULL if it has none. */
    uint64_t oldest_ns;           /* When its oldest waiting request came, or NEVER. */
    bool is_promised;             /* The seat is reserved for an older request. */
};

struct view {
    struct sim *sim;
    const struct sim_model *model;
    struct app apps[APPS_MAX];
    size_t count;
    unsigned seats_each; /* On one GPU. */
    uint64_t seated[PLAN_GPUS_MAX];
};

static void look(struct view *view, struct sim *sim)
{
    view->sim = sim;
    view->count = 0;
    plan_begin_run(&sim->plan, sim->now_ns);
    memcpy(view->seated, sim->seats, sizeof view->seated);
    LIST_EACH (planned, &sim->plan.deployments, struct plan_deployment, link) {
        struct sim_deployment *deployment = planned->owner;
        struct sim_request *oldest = LIST_FIRST(&deployment->queue, struct sim_request, link);

        assert(view->count < APPS_MAX);
        view->apps[view->count++] =
            (struct app){planned, LIST_FIRST(&planned->replicas, struct plan_replica, link),
                         oldest ? oldest->arrived_ns : NEVER};
        view->model = &deployment->model;
        view->seats_each = PLAN_WHOLE / planned->resources.share;
    }
    assert(view->count);
}

static bool is_seated(const struct app *app)
{
    return app->replica && plan_holds_seat(app->replica);
}

static bool is_awake(const struct app *app)
{
    return app->replica && app->replica->state == PLAN_AWAKE;
}

static bool wants_seat(const struct app *app)
{
    return app->oldest_ns != NEVER && !is_seated(app);
}

/* Every seat must keep the memory to start a process. */
static bool can_park_another(const struct view *view)
{
    const struct plan *plan = &view->sim->plan;
    uint64_t parked = 1, seats = (uint64_t)plan->gpu_count * view->seats_each;

    for (const struct app *app = view->apps; app < view->apps + view->count; app++)
        parked += app->replica && plan_checkpoint_bytes(app->replica);
    uint64_t bytes = units_min(parked + seats, view->count) * view->model->host_bytes +
                     parked * view->model->gpu_bytes;
    return bytes <= plan->host_budget_bytes;
}

static void leave(struct view *view, struct app *app)
{
    bool parks = can_park_another(view);

    plan_enter(app->replica, parks ? PLAN_PARKING : PLAN_STOPPING, view->sim->now_ns);
    plan_act(parks ? PLAN_PARK : PLAN_STOP, app->planned, app->replica,
             (struct plan_reason){WHY_NOTHING});
}

static void start_or_wake(struct view *view, struct app *app, unsigned gpu)
{
    enum plan_verb verb = app->replica ? PLAN_WAKE : PLAN_START;

    view->seated[gpu]++;
    if (app->replica)
        plan_enter(app->replica, PLAN_WAKING, view->sim->now_ns);
    else
        app->replica = plan_add_replica(app->planned, 1ULL << gpu, view->sim->now_ns);
    plan_act(verb, app->planned, app->replica, (struct plan_reason){WHY_NOTHING});
}

/* ---- Round robin ---- */

/* Returns the next app after `last` that is assigned to the seat and wants it, or NULL. */
static struct app *next_in_round(struct view *view, size_t seat, size_t seats, size_t last)
{
    for (size_t step = 1; step <= view->count; step++) {
        size_t index = (last + step) % view->count;
        if (index % seats == seat && wants_seat(&view->apps[index]))
            return &view->apps[index];
    }
    return NULL;
}

void plain_round_robin(struct sim *sim)
{
    static size_t last_holders[APPS_MAX];
    struct view view;

    look(&view, sim);
    size_t seats = (size_t)sim->plan.gpu_count * view.seats_each;
    for (size_t seat = 0; seat < seats && seat < view.count; seat++) {
        if (!sim->now_ns)
            last_holders[seat] = seat;
        struct app *holder = &view.apps[last_holders[seat]];
        struct app *next = next_in_round(&view, seat, seats, last_holders[seat]);

        if (next && !is_seated(holder)) {
            start_or_wake(&view, next, (unsigned)(seat % sim->plan.gpu_count));
            last_holders[seat] = (size_t)(next - view.apps);
        } else if (next && is_awake(holder) && holder->oldest_ns > holder->replica->since_ns) {
            leave(&view, holder);
        }
    }
}

/* ---- First come, first served ---- */

static int oldest_first(const void *left, const void *right)
{
    const struct app *a = *(struct app *const *)left, *b = *(struct app *const *)right;
    return (a->oldest_ns > b->oldest_ns) - (a->oldest_ns < b->oldest_ns);
}

/* Returns the GPU of `mask` with most seats free, or -1 if all are full. */
static int emptiest_gpu(const struct view *view, uint64_t mask)
{
    uint64_t fewest = view->seats_each;
    int emptiest = -1;

    for (unsigned gpu = 0; gpu < view->sim->plan.gpu_count; gpu++) {
        if (mask >> gpu & 1 && view->seated[gpu] < fewest) {
            fewest = view->seated[gpu];
            emptiest = (int)gpu;
        }
    }
    return emptiest;
}

/* Prefers a replica that is leaving, then the longest idle, then one on its last request. */
static struct app *choose_victim(struct view *view, uint64_t mask, uint64_t oldest_ns)
{
    struct app *victim = NULL;

    for (struct app *app = view->apps; app < view->apps + view->count; app++) {
        if (!is_seated(app) || app->is_promised || !(app->replica->gpu_mask & mask))
            continue;
        if (!plan_is_present(app->replica))
            return app;
        if (is_awake(app) && app->oldest_ns > oldest_ns &&
            (!victim || app->replica->used_ns < victim->replica->used_ns))
            victim = app;
    }
    return victim;
}

void plain_first_come(struct sim *sim)
{
    struct app *line[APPS_MAX];
    size_t length = 0;
    struct view view;

    look(&view, sim);
    for (struct app *app = view.apps; app < view.apps + view.count; app++)
        if (wants_seat(app))
            line[length++] = app;
    qsort((void *)line, length, sizeof(void *), oldest_first);
    for (size_t i = 0; i < length; i++) {
        struct app *app = line[i];
        uint64_t mask = app->replica ? app->replica->gpu_mask : UINT64_MAX;
        int gpu = emptiest_gpu(&view, mask);
        struct app *victim = gpu < 0 ? choose_victim(&view, mask, app->oldest_ns) : NULL;

        if (gpu >= 0)
            start_or_wake(&view, app, (unsigned)gpu);
        if (victim && is_awake(victim))
            leave(&view, victim);
        if (victim)
            victim->is_promised = true;
    }
}
