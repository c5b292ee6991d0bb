/* The small text files of /proc and /sys. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Reads the start of one, as a string. Returns false if there is none. */
bool kernel_file_read(const char *folder, const char *name, char *text, size_t size);

/* How many of this thread's reads have failed for lack of descriptors or memory. Those say nothing
 * of whether the file exists. */
unsigned kernel_file_shortages(void);
