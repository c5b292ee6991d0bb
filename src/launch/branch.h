/* One deployment's own copy of its template, which has gone further before it forks replicas: it
 * has imported the libraries that the first replica went on to import, or, for `share_weights`,
 * run the user's import and the constructor.
 *
 * Each such step is taken by a new copy, which replaces the last only if it passes the audit, so a
 * step can never cost a deployment its forks. Orders wait while one is being taken. Until one has
 * succeeded, they go to the template; after that, its process is ended unless another deployment
 * uses it. */
#pragma once

#include "launch/template.h"

enum branch_step { BRANCH_AT_REST, BRANCH_LEARNING, BRANCH_CONSTRUCTING };

struct branch {
    uv_timer_t timer; /* Limits a step of learning. The owner closes it. */
    struct template *template;
    const struct spec_app *app;
    const struct spec_deployment *spec;
    struct process *process; /* The last copy that passed, or NULL. */
    struct list orders;

    enum branch_step step;
    struct template_order copy_order;
    struct process *copy; /* That is taking the step. */
    char *error;          /* What the copy said before it exited. */

    uint64_t teacher;      /* The number of the replica whose imports count, or 0. */
    uint64_t last_teacher; /* Its successor has a higher number. */
    json_t *lesson;        /* Imports, in order, that are yet to be learnt. */
    size_t in_hand;        /* How many of them the copy was given. */
    bool has_stopped_learning;
    bool has_diverged; /* Nothing is learnt again. */

    char *obstacle; /* Why it does not share weights, though it was asked to. */
};

void branch_init(struct branch *branch, uv_loop_t *loop, struct template *template,
                 const struct spec_app *app, const struct spec_deployment *spec);
void branch_fini(struct branch *branch);

/* As template_order(). */
void branch_order(struct branch *branch, struct template_order *order);

/* The process that its replicas now fork from, or NULL. */
struct process *branch_source(const struct branch *branch);

/* Ends its copy, if it has one that is at rest, and returns whether it did. */
bool branch_unload(struct branch *branch);

/* A replica did not prepare for a learnt library as the first did. Drops what was learnt. */
void branch_note_divergence(struct branch *branch);

/* Whether a replica that starts now should report what it imports. */
bool branch_wants_teacher(const struct branch *branch);

/* Hears such a report, from the replica with that number. */
void branch_learn(struct branch *branch, uint64_t number, json_t *modules);
