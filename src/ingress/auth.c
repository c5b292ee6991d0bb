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

static char *read_keys(struct auth *auth, const struct stat *file)
{
    char *error = keys_read(&auth->keys, auth->path);

    if (error)
        return error;
    auth->inode = file->st_ino;
    auth->change_at = (uv_timespec_t){file->st_ctim.tv_sec, file->st_ctim.tv_nsec};
    log_info("requests need %s from %s", auth->keys.count == 1 ? "the key" : "one of the keys",
             auth->path);
    for (size_t i = 0; i < auth->keys.count; i++) {
        if (strlen(auth->keys.all[i]) < GUESSABLE_BELOW_BYTES) {
            log_warning("a key there is short enough to guess. Use `openssl rand -hex 32`");
            break;
        }
    }
    return NULL;
}

bool auth_init(struct auth *auth, const char *path)
{
    struct stat file = {0};

    *auth = (struct auth){.path = make_absolute(path)};
    auth->is_watched = !stat(auth->path, &file) && S_ISREG(file.st_mode);
    auth->error = read_keys(auth, &file);
    if (auth->error)
        log_error("%s", auth->error);
    return !auth->error;
}

void auth_fini(struct auth *auth)
{
    keys_fini(&auth->keys);
    free(auth->path);
    free(auth->error);
}

static void follow_file(struct auth *auth)
{
    struct stat file = {0};

    if (!stat(auth->path, &file) && !auth->error && file.st_ino == auth->inode &&
        file.st_ctim.tv_sec == auth->change_at.tv_sec &&
        file.st_ctim.tv_nsec == auth->change_at.tv_nsec)
        return;
    char *error = read_keys(auth, &file);
    if (error && (!auth->error || strcmp(error, auth->error) != 0))
        log_warning("%s. Until then, the keys stay as they were", error);
    alloc_replace(&auth->error, error);
}

const char *auth_authorize(struct auth *auth, struct connection *connection)
{
    struct bytes value;
    uint64_t now_ms = uv_now(connection->socket.handle.loop);

    if (auth->is_watched && now_ms - auth->looked_ms >= LOOK_PERIOD_MS) {
        auth->looked_ms = now_ms;
        follow_file(auth);
    }
    if (!parser_find_header(&connection->parser.request, BYTES("authorization"), &value))
        return "This server needs an API key. Send the header \"Authorization: Bearer KEY\".";
    if (!keys_accept(&auth->keys, value))
        return "The Authorization header has no key that this server knows. Send "
               "\"Bearer KEY\", or the key as the password.";
    return NULL;
}
