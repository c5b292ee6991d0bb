/* The small text files of /proc and /sys. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Reads the start of a file, whose path is given as for printf(), as a string. Returns false if it
 * cannot be opened, and the string is then empty. */
__attribute__((format(printf, 3, 4))) bool kernel_file_read(char *text, size_t size,
                                                            const char *path_format, ...);

/* Returns how many of this thread's reads have failed for lack of descriptors or memory, rather
 * than because the file was missing. */
unsigned kernel_file_shortages(void);

/* Calls `visit` with the folder of our cgroup (v1 or v2) for `controller`, and then with each above
 * it, since any of them may hold the limit. `root` is where /proc and /sys are: "" except in tests.
 */
void kernel_file_each_cgroup(const char *root, const char *controller,
                             void (*visit)(const char *folder, void *context), void *context);
