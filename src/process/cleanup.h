/* The supervisor's tasks for the exit of particular children: folders to remove, descendants to
 * kill, and grace periods. Zeroed means "no tasks". Each call is linear in their number. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum { CLEANUP_GRACE_S = 10 };

struct cleanup {
    struct cleanup_task *tasks;
    size_t count;
};

/* Has a folder removed once every child that it was added for has exited. */
void cleanup_add_folder(struct cleanup *cleanup, pid_t child, const char *folder);

/* Has a descendant killed when the child exits, after which /proc no longer links the two. */
void cleanup_add_descendant(struct cleanup *cleanup, pid_t child, pid_t descendant,
                            uint64_t start_ticks);

/* Gives a child that has been told to exit CLEANUP_GRACE_S to do so. */
void cleanup_allow_grace(struct cleanup *cleanup, pid_t child);
bool cleanup_is_in_grace(const struct cleanup *cleanup, pid_t child);

/* Kills the children whose grace has run out. Returns the milliseconds until the next, or -1. */
int cleanup_kill_overdue(struct cleanup *cleanup);

void cleanup_on_exit(struct cleanup *cleanup, pid_t child);

/* Removes every folder. Call it once no child is left. */
void cleanup_fini(struct cleanup *cleanup);
