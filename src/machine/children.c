#include "machine/children.h"

#include "base/alloc.h"
#include "machine/kernel_file.h"

#include <glob.h>
#include <stdlib.h>

size_t children_list(const char *root, pid_t parent, pid_t **pids)
{
    char text[8192], *pattern = alloc_format("%s/proc/%d/task/*", root, parent);
    glob_t threads = {0};
    size_t count = 0;

    *pids = NULL;
    glob(pattern, GLOB_NOSORT, NULL, &threads);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char *rest = text;
        if (!kernel_file_read(threads.gl_pathv[i], "children", text, sizeof text))
            continue;
        for (pid_t pid; (pid = (pid_t)strtol(rest, &rest, 10)) > 0;) {
            *pids = alloc_resize(*pids, (count + 1) * sizeof **pids);
            (*pids)[count++] = pid;
        }
    }
    globfree(&threads);
    free(pattern);
    return count;
}
