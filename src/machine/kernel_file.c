#include "machine/kernel_file.h"

#include "base/alloc.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

static _Thread_local unsigned shortages;

unsigned kernel_file_shortages(void)
{
    return shortages;
}

bool kernel_file_read(const char *folder, const char *name, char *text, size_t size)
{
    char *path = alloc_format("%s/%s", folder, name);
    FILE *file = fopen(path, "re");

    shortages += !file && (errno == EMFILE || errno == ENFILE || errno == ENOMEM);
    free(path);
    if (!file)
        return false;
    // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): fread() returns at most size - 1.
    text[fread(text, 1, size - 1, file)] = '\0';
    fclose(file);
    return true;
}
