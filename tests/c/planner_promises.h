/* A simulated machine that checks the planner's promises after every plan and every step.
 *
 * A promise is an invariant that the docs state. The checks use the simulator's true figures, and
 * not the planner's. The first broken promise is kept, with the events that led to it. */
#pragma once

#include "sim/sim.h"

enum { PROMISES_DEPLOYMENTS_MAX = 16, PROMISES_EVENTS_MAX = 256 };

struct promises {
    struct sim sim;

    /* The test sets these. */
    uint64_t run_max_ns;       /* The longest that a request runs, apart from its calls. */
    uint64_t healthy_since_ns; /* The end of the last fault. No wait is judged before it. */

    char *broken; /* NULL while every promise has been kept. */
    char *events[PROMISES_EVENTS_MAX];
    size_t event_count;
    uint64_t last_move_ns; /* When any replica last had an action. */

    struct promises_record {
        uint64_t starved_since_ns; /* With requests waiting and no replica, or NEVER. */
        uint64_t beside_idle_since_ns;
        uint64_t longest_wait_ns;
        unsigned actions[PLAN_REFUSE + 1], endings[SIM_LOST + 1];
    } records[PROMISES_DEPLOYMENTS_MAX];
    const struct sim_deployment *first_in_line;
    uint64_t passed_over_ns, behind_backlog_ns, checked_ns;
    bool was_draining_a_caller, was_behind_backlog;
};

/* Makes a replica begin or end background work, or run out of GPU memory and carry on. */
void sim_set_working(struct sim_replica *replica, bool has_background_work);
void sim_overflow(struct sim_replica *replica);

void promises_init(struct promises *promises);
void promises_fini(struct promises *promises);

void promises_break(struct promises *promises, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Returns whether one of the latest events contains these words. */
bool promises_have_event(const struct promises *promises, const char *words);

void promises_print_events(const struct promises *promises);
