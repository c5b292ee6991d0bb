#include "cli/common/client.h"

#include "admin/discovery.h"
#include "base/alloc.h"
#include "base/log.h"
#include "cli/common/field.h"
#include "cli/common/reply_reader.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { TIMEOUT_S = 5, READ_BYTES = 64 << 10, REPLY_BYTES_MAX = 256 << 20, EXIT_POLL_US = 10000 };

/* ---- One request ---- */

/* Connects to a Unix socket, and returns the descriptor or -1. A timeout of 0 means none. */
static int connect_to(const char *path, time_t timeout_s)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct timeval timeout = {.tv_sec = timeout_s};

    int size = snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int fd = size < (int)sizeof address.sun_path ? socket(AF_UNIX, SOCK_STREAM, 0) : -1;
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    if (!connect(fd, (struct sockaddr *)&address, sizeof address))
        return fd;
    close(fd);
    return -1;
}

/* Logs and consumes the progress lines at the start of `body`. */
static void print_notes(struct buffer *body)
{
    for (bool is_note = true; is_note;) {
        struct bytes line = bytes_before(buffer_bytes(body), '\n');
        json_t *json =
            line.size < buffer_size(body) ? json_loadb(line.data, line.size, 0, NULL) : NULL;
        is_note = field_text(json, "note", NULL);
        if (is_note) {
            log_info("%s", field_text(json, "note", NULL));
            buffer_consume(body, line.size + 1);
        }
        json_decref(json);
    }
}

/* Sends a POST of `body`, or a GET if that is NULL, and closes `fd`. Returns the JSON of a complete
 * 2xx reply. Otherwise returns NULL, and sets `error` if the server sent anything. */
static json_t *exchange(int fd, const char *route, const char *body, char **error)
{
    const char *method = body ? "POST" : "GET", *fault = NULL;
    struct reply_reader reader = {0};
    char bytes[READ_BYTES];
    bool has_any = false;

    /* Ignore a write error, which the read reports: the server may refuse us in mid-upload. */
    dprintf(fd, "%s %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %zu\r\n\r\n%s", method, route,
            body ? strlen(body) : 0, body ? body : "");
    reply_reader_start(&reader, method, REPLY_BYTES_MAX);
    while (!fault && !reader.is_complete) {
        ssize_t size = read(fd, bytes, sizeof bytes);
        has_any |= size > 0;
        fault = reply_reader_feed(&reader, (struct bytes){bytes, size > 0 ? (size_t)size : 0});
        if (body)
            print_notes(&reader.body);
    }
    close(fd);

    struct bytes text = buffer_bytes(&reader.body);
    json_t *json = fault ? NULL : json_loadb(text.data, text.size, 0, NULL);
    if (!fault && !reply_reader_is_2xx(&reader)) {
        const char *message = field_text(json, "error", NULL);
        *error = message ? alloc_string(message) : reply_reader_describe(&reader);
        json_decref(json);
        json = NULL;
    } else if (!json && has_any) {
        *error = alloc_string(fault ? fault : "the answer is not JSON");
    }
    buffer_fini(&reader.body);
    return json;
}

/* GETs `route` from the Unix socket at `path`. Returns NULL if no server listens there, and JSON's
 * null, after a warning, if the request fails. */
static json_t *get(const char *path, const char *route)
{
    long pid = strtol(strrchr(path, '/') + 1, NULL, 10);
    int fd = connect_to(path, TIMEOUT_S);
    char *error = NULL;

    if (fd < 0)
        return NULL;
    json_t *answer = exchange(fd, route, NULL, &error);
    if (error)
        log_warning("cannot get %s from the server with pid %ld: %s", route, pid, error);
    else if (!answer)
        log_warning("the server with pid %ld does not answer. If it has hung, `kill -9` ends it",
                    pid);
    free(error);
    return answer ? answer : json_null();
}

/* ---- Choosing a server ---- */

/* Returns each live server's /status, by its socket's path. A `pid` other than 0 picks one. */
static json_t *get_statuses(const char *folder, pid_t pid)
{
    json_t *servers = json_object();
    DIR *sockets = folder ? opendir(folder) : NULL;

    for (const struct dirent *entry; sockets && (entry = readdir(sockets));) {
        char *path = alloc_format("%s/%s", folder, entry->d_name);
        if (strstr(entry->d_name, DISCOVERY_SUFFIX) &&
            (!pid || strtol(entry->d_name, NULL, 10) == pid))
            json_object_set_new_nocheck(servers, path, get(path, "/status"));
        free(path);
    }
    if (sockets)
        closedir(sockets);
    return servers;
}

/* Returns the socket path of the server on `port`, or of the only one if `port` is negative.
 * Returns NULL after logging why if there is not exactly one. */
static const char *choose(json_t *servers, double port)
{
    const char *name, *found = NULL;
    json_t *server;
    struct buffer list = {0};
    size_t matches = 0, silent = 0;

    json_object_foreach (servers, name, server) {
        if (json_is_null(server)) {
            silent++;
            continue;
        }
        json_int_t its_port = field_integer(server, "port");
        buffer_add_format(&list, "\n  --port %lld  %s", its_port, field_text(server, "target", ""));
        if (port < 0 || (json_int_t)port == its_port) {
            found = name;
            matches++;
        }
    }
    if (port < 0) /* The user may mean a server that did not answer. */
        matches += silent;
    if (!json_object_size(servers))
        log_error("you have no server running. Start one with `hotdesk run`");
    else if (silent == json_object_size(servers))
        log_error("no server of yours answers");
    else if (matches != 1)
        log_error("%s. Choose one:%.*s",
                  matches  ? "several servers are running"
                  : silent ? "no server that answers is on that port"
                           : "no server of yours is on that port",
                  BYTES_ARGS(buffer_bytes(&list)));
    buffer_fini(&list);
    return matches == 1 ? found : NULL;
}

/* Returns the path of the chosen server's socket and sets `status`, or logs why there is none. */
static char *find_server(double port, json_t **status)
{
    char *folder = discovery_folder(false);
    json_t *servers = get_statuses(folder, 0);
    const char *chosen = choose(servers, port);
    char *path = chosen ? alloc_string(chosen) : NULL;

    if (chosen && status)
        *status = json_incref(json_object_get(servers, chosen));
    json_decref(servers);
    free(folder);
    return path;
}

json_t *client_get(double port, const char *route)
{
    json_t *answer = NULL;
    char *path = find_server(port, strcmp(route, "/status") ? NULL : &answer);

    if (path && !answer)
        answer = get(path, route);
    free(path);
    return json_is_null(answer) ? NULL : answer;
}

json_t *client_get_status_of(const char *folder, pid_t pid)
{
    json_t *servers = get_statuses(folder, pid);
    json_t *status = json_incref(json_object_iter_value(json_object_iter(servers)));

    json_decref(servers);
    return json_is_null(status) ? NULL : status;
}

char *client_find_socket(double port)
{
    return find_server(port, NULL);
}

/* ---- Commands ---- */

json_t *client_post(const char *socket, const char *route, json_t *body)
{
    json_object_set_new(body, "progress", json_true());
    char *text = json_dumps(body, JSON_COMPACT), *error = NULL;
    int fd = connect_to(socket, 0);
    json_t *answer = fd < 0 ? NULL : exchange(fd, route, text, &error);
    const char *failure = field_text(answer, "error", error);

    FIELD_EACH (warning, answer, "warnings")
        log_warning("%s", json_string_value(warning));
    if (!answer || failure) {
        log_error("%s", failure ? failure : "the server gave no answer. It may have ended");
        json_decref(answer);
        answer = NULL;
    }
    free(text);
    free(error);
    return answer;
}

void client_await_exit(const char *socket)
{
    for (int fd; (fd = connect_to(socket, TIMEOUT_S)) >= 0; usleep(EXIT_POLL_US))
        close(fd);
}
