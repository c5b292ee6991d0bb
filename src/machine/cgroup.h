/* The limits that control groups, version 1 or 2, put on this process. */
#pragma once

/* Calls `visit` with the folder of our group for `controller`, and then with each above it, since
 * any of them may hold the limit. `root` is where /proc and /sys are: "" except in tests. */
void cgroup_each(const char *root, const char *controller,
                 void (*visit)(const char *folder, void *context), void *context);
