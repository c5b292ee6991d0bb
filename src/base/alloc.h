/* Heap allocation that does not fail.
 *
 * Whatever a client or a replica can make us hold has a limit of its own, so a failed malloc means
 * that the machine is beyond help: these functions say so and abort. Release with free(). */
#pragma once

#include <stdarg.h>
#include <stddef.h>

void *alloc_zeroed(size_t count, size_t size);
void *alloc_resize(void *memory, size_t size);
char *alloc_string(const char *text);
char *alloc_format(const char *format, ...) __attribute__((format(printf, 1, 2)));
char *alloc_vformat(const char *format, va_list arguments) __attribute__((format(printf, 1, 0)));

/* Frees the string in `*owner`, and stores `text` there, taking ownership of it. */
void alloc_replace(char **owner, char *text);
