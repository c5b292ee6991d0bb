/* Files that are in memory and have no name: memfds, and deleted files on a tmpfs. No process's PSS
 * shows them unless it maps them, and they go when the last process closes them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The files that have been counted. Zeroed means none. */
struct unlinked {
    struct unlinked_file *files;
    size_t count;
};

/* Returns the size of the unlinked files that a process has open and that were not counted before,
 * except those under 1 MiB. `folder` is the process's, in /proc. Linear in its descriptors. */
uint64_t unlinked_add(struct unlinked *counted, const char *folder);

void unlinked_fini(struct unlinked *counted);
