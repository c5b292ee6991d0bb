#include "machine/kernel_file.h"

#include "base/alloc.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local unsigned shortages;

unsigned kernel_file_shortages(void)
{
    return shortages;
}

bool kernel_file_read(char *text, size_t size, const char *path_format, ...)
{
    char path[PATH_MAX];
    va_list arguments;

    va_start(arguments, path_format);
    vsnprintf(path, sizeof path, path_format, arguments);
    va_end(arguments);
    FILE *file = fopen(path, "re");
    shortages += !file && (errno == EMFILE || errno == ENFILE || errno == ENOMEM);
    // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): fread() returns at most size - 1.
    text[file ? fread(text, 1, size - 1, file) : 0] = '\0';
    if (!file)
        return false;
    fclose(file);
    return true;
}

void kernel_file_each_cgroup(const char *root, const char *controller,
                             void (*visit)(const char *folder, void *context), void *context)
{
    char groups[8192], *rest = groups;

    kernel_file_read(groups, sizeof groups, "%s/proc/self/cgroup", root);
    /* Each line is id:controllers:path, and version 2 names no controller. */
    for (char *path; (path = strsep(&rest, "\n"));) {
        strsep(&path, ":");
        char *controllers = strsep(&path, ":"), *name;
        bool is_version_1 = path && *controllers;
        while ((name = strsep(&controllers, ",")) && strcmp(name, controller) != 0)
            continue;
        if (!path || (is_version_1 && !name))
            continue;

        /* Visit each ancestor too: a container may show the host's path but mount only its end. */
        for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
            *end = '\0';
            char *folder =
                alloc_format("%s/sys/fs/cgroup/%s%s", root, is_version_1 ? controller : "", path);
            visit(folder, context);
            free(folder);
        }
    }
}
