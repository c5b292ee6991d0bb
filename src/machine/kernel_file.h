/* The small text files of /proc and /sys. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Reads the start of a file as a string. Returns false if it cannot be opened. */
bool kernel_file_read(const char *folder, const char *name, char *text, size_t size);

/* Returns how many of this thread's reads have failed for lack of descriptors or memory, rather
 * than because the file was missing. */
unsigned kernel_file_shortages(void);
