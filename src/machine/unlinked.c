#include "machine/unlinked.h"

#include "base/alloc.h"
#include "base/units.h"

#include <dirent.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define DELETED " (deleted)"
enum { BLOCK_BYTES = 512 };

struct unlinked_file {
    dev_t device;
    ino_t inode;
};

/* This check comes first, since readlink() touches no file system that could be slow. */
static bool is_deleted(const char *link)
{
    char target[PATH_MAX];
    ssize_t size = readlink(link, target, sizeof target), tail = sizeof DELETED - 1;

    return size >= tail && !memcmp(target + size - tail, DELETED, (size_t)tail);
}

static uint64_t add_file(struct unlinked *counted, const char *link)
{
    struct statfs system;
    struct stat file;

    if (!is_deleted(link) || statfs(link, &system) || system.f_type != TMPFS_MAGIC ||
        stat(link, &file) || (uint64_t)file.st_blocks * BLOCK_BYTES < MIB(1))
        return 0;
    for (size_t i = 0; i < counted->count; i++)
        if (counted->files[i].device == file.st_dev && counted->files[i].inode == file.st_ino)
            return 0;
    counted->files = alloc_resize(counted->files, (counted->count + 1) * sizeof *counted->files);
    counted->files[counted->count++] = (struct unlinked_file){file.st_dev, file.st_ino};
    return (uint64_t)file.st_blocks * BLOCK_BYTES;
}

uint64_t unlinked_add(struct unlinked *counted, const char *folder)
{
    char *path = alloc_format("%s/fd", folder);
    DIR *descriptors = opendir(path);
    uint64_t bytes = 0;

    for (const struct dirent *entry; descriptors && (entry = readdir(descriptors));) {
        char *link = alloc_format("%s/%s", path, entry->d_name);
        bytes += add_file(counted, link);
        free(link);
    }
    if (descriptors)
        closedir(descriptors);
    free(path);
    return bytes;
}

void unlinked_fini(struct unlinked *counted)
{
    free(counted->files);
    *counted = (struct unlinked){0};
}
