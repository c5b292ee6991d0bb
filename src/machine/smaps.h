/* What the memory of a set of processes is made of, from each one's /proc/PID/smaps.
 *
 * Reading that takes tens of milliseconds for a process with a model in it, so never do it on the
 * server's loop. The figures are not of one instant. Zeroed means "no processes". */
#pragma once

#include "base/buffer.h"

#include <sys/types.h>

enum smaps_kind {
    SMAPS_LIBRARIES, /* The program, its shared objects and the C library's tables. */
    SMAPS_WEIGHTS,   /* Any other mapped file. */
    SMAPS_HEAP,      /* Memory with no file behind it. */
    SMAPS_KINDS,
};

struct smaps_process {
    pid_t pid, parent;
    pid_t source;         /* The process that it was forked from, or 0. The caller sets this. */
    bool is_same_program; /* It runs the same program as the first in the set. */
    bool is_unreadable;   /* It is another user's, or forbids reading. Its figures are 0. */

    /* Own and shared bytes add up to the PSS. A page is "own" if this process wrote it and no other
     * has it. A file's page is shared even if only one maps it, since the next maps it for free. */
    uint64_t own_bytes[SMAPS_KINDS], shared_bytes[SMAPS_KINDS];
    uint64_t rss_bytes, anonymous_bytes; /* With every shared page in full, as top counts. */
};

struct smaps {
    struct smaps_process *processes;
    size_t count;
    bool has_true_pss; /* Some process's PSS differs from its RSS, as none does under gVisor. */

    /* Private. */
    struct buffer spans; /* An array of struct smaps_span. */
    char *first_program;
};

/* Adds a process, unless it has gone. `root` is where /proc is: "" except in tests. Returns 0 or a
 * negative errno. */
int smaps_add(struct smaps *smaps, const char *root, pid_t pid, pid_t parent);

/* Adds `head` and then its descendants, parents first. Returns the result for `head`. */
int smaps_add_tree(struct smaps *smaps, pid_t head);

/* Returns NULL if the process is not in the set. Linear. */
struct smaps_process *smaps_find(const struct smaps *smaps, pid_t pid);

/* Estimates PSS under gVisor, which calls every page private; does nothing if `has_true_pss`. A
 * mapping of a file counts once, at the most that any process has of it. A fork is charged only
 * with what it has beyond its `source`. Call it once. Quadratic. */
void smaps_count_shared_once(struct smaps *smaps);

void smaps_fini(struct smaps *smaps);
