#include "machine/cgroup.h"

#include "base/alloc.h"
#include "machine/kernel_file.h"

#include <stdlib.h>
#include <string.h>

#define MOUNT "/sys/fs/cgroup"

static bool is_listed(const char *word, const char *comma_separated)
{
    char *list = alloc_format(",%s,", comma_separated), *item = alloc_format(",%s,", word);
    bool found = strstr(list, item);

    free(list);
    free(item);
    return found;
}

void cgroup_each(const char *root, const char *controller,
                 void (*visit)(const char *folder, void *context), void *context)
{
    char groups[8192], *rest = groups;

    if (!kernel_file_read(root, "proc/self/cgroup", groups, sizeof groups))
        return;
    /* Each line is id:controllers:path, and version 2 names no controller. */
    for (char *path; (path = strsep(&rest, "\n"));) {
        strsep(&path, ":");
        const char *controllers = strsep(&path, ":");
        if (!path || (*controllers && !is_listed(controller, controllers)))
            continue;

        /* A container may show the host's path and mount only its end, which going up finds. */
        for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
            *end = '\0';
            char *folder =
                alloc_format("%s" MOUNT "/%s%s", root, *controllers ? controller : "", path);
            visit(folder, context);
            free(folder);
        }
    }
}
