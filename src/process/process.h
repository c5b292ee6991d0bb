/* The core's view of the processes that it starts, all of which are children of the keeper.
 *
 * A process is known first by its socket, and says its pid in a "hello". Its owner hears everything
 * that it sent, and then `on_exit`, exactly once; after that the process is freed. A process that
 * closes its socket or sends nonsense is killed. */
#pragma once

#include "wire/channel.h"

/* The keeper, and all that it keeps. Its memory must outlive the loop. */
struct processes {
    void (*on_supervisor_lost)(struct processes *processes);
    struct channel channel;
    uv_process_t supervisor;
    struct list all;
};

struct process;

struct process_events {
    void (*on_control)(void *owner, const char *op, json_t *message);
    void (*on_frame)(void *owner, const struct wire_frame *frame); /* May be NULL. */
    void (*on_exit)(void *owner, const char *how); /* Such as "exited with status 3". */
};

struct process {
    struct channel channel;
    struct processes *processes;
    struct list link;
    const struct process_events *events; /* NULL while it has no owner. */
    void *owner;
    pid_t pid;            /* 0 until its hello. */
    pid_t template_pid;   /* Of the one that was asked to fork it, */
    uint64_t ordered_ns;  /* and when. */
    uint64_t deadline_ns; /* Or 0. */
    bool is_killed, is_gone, is_overdue;
};

/* Returns 0 or a negative errno. */
int processes_start(struct processes *processes, uv_loop_t *loop,
                    void (*on_supervisor_lost)(struct processes *));

/* Has this socket and its scratch folder removed when the core ends, even if it is killed. */
void processes_unlink_on_exit(struct processes *processes, const char *path);

/* Kills all that is left, and tells no owner. The loop runs until everything has gone. */
void processes_stop(struct processes *processes);

/* These return NULL and set errno on failure. `argv` is taken, and `env` is added to our own. */
struct process *process_spawn(struct processes *processes, json_t *argv, json_t *env);

/* Asks a template for a copy of itself. */
struct process *process_fork(struct process *template);

/* Kills the processes that are past their limit, and the templates that were asked long ago and
 * have not forked. Call it now and then. Linear. */
void processes_kill_overdue(struct processes *processes, uint64_t now_ns);

void process_adopt(struct process *process, const struct process_events *events, void *owner);
void process_kill(struct process *process);

/* Gives it so long, and at least 10 s, unless it is adopted again before that. */
void process_set_deadline(struct process *process, uint64_t hang_timeout_ns);

/* Has a process that has said hello, and awaits an order, run its exit handlers and exit. The
 * keeper kills it after CLEANUP_GRACE_S, and no sooner even if the core ends. */
void process_ask_to_exit(struct process *process);

/* Kills it, and tells its owner nothing more. `process` may be NULL. */
void process_discard(struct process *process);

/* Takes `message`. `fd` is -1 or borrowed. A process that cannot be told is killed. */
void process_send(struct process *process, json_t *message, int fd);
