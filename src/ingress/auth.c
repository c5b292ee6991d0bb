#include "ingress/auth.h"

#include "base/alloc.h"
#include "base/log.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LOOK_PERIOD_MS = 1000, GUESSABLE_BELOW_BYTES = 16 };

/* Links are kept, since Kubernetes updates a Secret by pointing one elsewhere. */
static char *make_absolute(const char *path)
{
    char *folder = path[0] == '/' ? NULL : getcwd(NULL, 0);
    char *absolute = folder ? alloc_format("%s/%s", folder, path) : alloc_string(path);

    free(folder);
    return absolute;
}

static char *read_keys(struct guard *guard, const struct stat *file)
{
    char *error = keys_read(&guard->keys, guard->path);

    if (error)
        return error;
    guard->inode = file->st_ino;
    guard->change_at = (uv_timespec_t){file->st_ctim.tv_sec, file->st_ctim.tv_nsec};
    log_info("requests need %s from %s", guard->keys.count == 1 ? "the key" : "one of the keys",
             guard->path);
    for (size_t i = 0; i < guard->keys.count; i++) {
        if (strlen(guard->keys.all[i]) < GUESSABLE_BELOW_BYTES) {
            log_warning("a key there is short enough to guess. Use `openssl rand -hex 32`");
            break;
        }
    }
    return NULL;
}

bool guard_init(struct guard *guard, const char *path)
{
    struct stat file = {0};

    *guard = (struct guard){.path = make_absolute(path)};
    guard->is_watched = !stat(guard->path, &file) && S_ISREG(file.st_mode);
    guard->error = read_keys(guard, &file);
    if (guard->error)
        log_error("%s", guard->error);
    return !guard->error;
}

void guard_fini(struct guard *guard)
{
    keys_fini(&guard->keys);
    free(guard->path);
    free(guard->error);
}

static void follow_file(struct guard *guard)
{
    struct stat file = {0};

    if (!stat(guard->path, &file) && !guard->error && file.st_ino == guard->inode &&
        file.st_ctim.tv_sec == guard->change_at.tv_sec &&
        file.st_ctim.tv_nsec == guard->change_at.tv_nsec)
        return;
    char *error = read_keys(guard, &file);
    if (error && (!guard->error || strcmp(error, guard->error) != 0))
        log_warning("%s. Until then, the keys stay as they were", error);
    alloc_replace(&guard->error, error);
}

const char *guard_screen(struct guard *guard, struct connection *connection)
{
    struct bytes value;
    uint64_t now_ms = uv_now(connection->socket.handle.loop);

    if (guard->is_watched && now_ms - guard->looked_ms >= LOOK_PERIOD_MS) {
        guard->looked_ms = now_ms;
        follow_file(guard);
    }
    if (!parser_find_header(&connection->parser.request, BYTES("authorization"), &value))
        return "This server needs an API key. Send the header \"Authorization: Bearer KEY\".";
    if (!keys_admit(&guard->keys, value))
        return "The Authorization header has no key that this server knows. Send "
               "\"Bearer KEY\", or the key as the password.";
    return NULL;
}
