#include "admin/discovery.h"

#include "base/alloc.h"
#include "base/log.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>
#include <uv.h>

enum { NAME_BYTES_MAX = sizeof("/4194304-12345678" DISCOVERY_SUFFIX) };

static const char *find_fault(const char *folder)
{
    struct stat found;

    if (strlen(folder) + NAME_BYTES_MAX > sizeof((struct sockaddr_un){0}.sun_path))
        return "its path is too long for a socket";
    if ((mkdir(folder, 0700) && errno != EEXIST) || lstat(folder, &found))
        return strerror(errno);
    /* Check the owner and mode, since another user could have made this folder in /tmp first. */
    if (!S_ISDIR(found.st_mode) || found.st_uid != geteuid() || found.st_mode & 022)
        return "it is not a folder that only you can write to";
    return NULL;
}

char *discovery_folder(bool is_for_trials)
{
    const char *chosen = getenv("HOTDESK_RUNTIME_DIR");
    char *folder =
        chosen && *chosen ? alloc_string(chosen) : alloc_format("/tmp/hotdesk-%u", geteuid());
    const char *fault = find_fault(folder);

    if (!fault && is_for_trials) {
        alloc_replace(&folder, alloc_format("%s/trials", folder));
        fault = find_fault(folder);
    }
    if (!fault)
        return folder;
    log_warning("commands cannot find servers through %s: %s. Set HOTDESK_RUNTIME_DIR to another "
                "folder",
                folder, fault);
    free(folder);
    return NULL;
}

char *discovery_new_path(void)
{
    char *folder = discovery_folder(false);
    uint32_t salt = 0; /* Containers can share a folder and a pid. */

    uv_random(NULL, NULL, &salt, sizeof salt, 0, NULL);
    char *path = alloc_format("%s%s%d-%08x" DISCOVERY_SUFFIX, folder ? folder : "",
                              folder ? "/" : "", getpid(), salt);
    free(folder);
    return path;
}
