/* The small text files of /proc and /sys. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Reads the start of one, as a string. Returns false if there is none. */
bool kernel_file_read(const char *folder, const char *name, char *text, size_t size);
