/* A process's children, as /proc lists them. A kernel built without those files shows none. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

/* Returns how many there are, and an array for the caller to free. `root` is where /proc is: "" for
 * this machine's. It reads one file for each thread. */
size_t children_list(const char *root, pid_t parent, pid_t **pids);
