#include "cli/common/client.h"

#include "admin/discovery.h"
#include "base/alloc.h"
#include "base/buffer.h"
#include "base/log.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { PATIENCE_S = 5, READ_BYTES = 64 << 10, REPLY_BYTES_MAX = 256 << 20, EXIT_POLL_US = 10000 };

static json_t *read_json(int fd, const char *route)
{
    char *request = alloc_format("GET %s HTTP/1.0\r\n\r\n", route);
    struct buffer reply = {0};

    ssize_t got = send(fd, request, strlen(request), MSG_NOSIGNAL);
    free(request);
    while (got > 0 && buffer_size(&reply) < REPLY_BYTES_MAX &&
           (got = read(fd, buffer_reserve(&reply, READ_BYTES), READ_BYTES)) > 0)
        reply.end += (size_t)got;

    struct bytes all = buffer_bytes(&reply);
    const char *gap = memmem(all.data, all.size, "\r\n\r\n", 4);
    json_t *status = gap ? json_loadb(gap, all.size - (size_t)(gap - all.data), 0, NULL) : NULL;
    buffer_fini(&reply);
    return status;
}

/* Returns the descriptor, or -1. */
static int connect_to(const char *path, time_t patience_s)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct timeval patience = {.tv_sec = patience_s};

    int size = snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int fd = size < (int)sizeof address.sun_path ? socket(AF_UNIX, SOCK_STREAM, 0) : -1;
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    if (!connect(fd, (struct sockaddr *)&address, sizeof address))
        return fd;
    close(fd);
    return -1;
}

/* Returns NULL if no server is there, and JSON's null if one is there and does not answer. */
static json_t *ask(const char *folder, const char *name, const char *route)
{
    char *path = alloc_format("%s/%s", folder, name);
    int fd = connect_to(path, PATIENCE_S);

    free(path);
    if (fd < 0)
        return NULL;
    json_t *answer = read_json(fd, route);
    if (!answer)
        log_warning("the server with pid %ld does not answer. If it has hung, `kill -9` ends it",
                    strtol(name, NULL, 10));
    close(fd);
    return answer ? answer : json_null();
}

/* Each server's /status, by the name of its socket. A `pid` other than 0 picks one. */
static json_t *ask_all(const char *folder, pid_t pid)
{
    json_t *servers = json_object();
    DIR *sockets = folder ? opendir(folder) : NULL;

    for (const struct dirent *entry; sockets && (entry = readdir(sockets));)
        if (strstr(entry->d_name, DISCOVERY_SUFFIX) &&
            (!pid || strtol(entry->d_name, NULL, 10) == pid))
            json_object_set_new(servers, entry->d_name,
                                ask(folder, entry->d_name, "/status")); /* It skips NULL. */
    if (sockets)
        closedir(sockets);
    return servers;
}

/* Returns a key of `servers`, or NULL after logging why. */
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
        json_int_t its_port = json_integer_value(json_object_get(server, "port"));
        const char *target = json_string_value(json_object_get(server, "target"));
        buffer_add_format(&list, "\n  --port %lld  %s", its_port, target ? target : "");
        if (port < 0 || (json_int_t)port == its_port) {
            found = name;
            matches++;
        }
    }
    if (port < 0) /* The user may well mean one of those. */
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

json_t *client_get(double port, const char *route)
{
    char *folder = discovery_folder();
    json_t *servers = ask_all(folder, 0), *answer = NULL;
    const char *name = choose(servers, port);

    if (name && !strcmp(route, "/status"))
        answer = json_incref(json_object_get(servers, name));
    else if (name)
        answer = ask(folder, name, route);
    json_decref(servers);
    free(folder);
    return json_is_null(answer) ? NULL : answer;
}

json_t *client_get_status_of(const char *folder, pid_t pid)
{
    json_t *servers = ask_all(folder, pid);
    json_t *status = json_incref(json_object_iter_value(json_object_iter(servers)));

    json_decref(servers);
    return json_is_null(status) ? NULL : status;
}

char *client_find_socket(double port)
{
    char *folder = discovery_folder();
    json_t *servers = ask_all(folder, 0);
    const char *name = choose(servers, port);
    char *path = name ? alloc_format("%s/%s", folder, name) : NULL;

    json_decref(servers);
    free(folder);
    return path;
}

/* ---- Orders ---- */

/* Returns the first line of JSON that is not a note, or NULL. The reply's head has none. */
static json_t *follow(FILE *reply)
{
    json_t *answer = NULL;
    char *line = NULL;

    for (size_t capacity = 0; !answer && getline(&line, &capacity, reply) > 0;) {
        answer = json_loads(line, 0, NULL);
        const char *note = json_string_value(json_object_get(answer, "note"));
        if (note) {
            log_info("%s", note);
            json_decref(answer);
            answer = NULL;
        }
    }
    free(line);
    return answer;
}

json_t *client_post(const char *socket, const char *route, json_t *order)
{
    int fd = connect_to(socket, 0);
    FILE *reply = fd < 0 ? NULL : fdopen(fd, "r");
    json_t *answer = NULL, *warning;
    size_t index;

    json_object_set_new(order, "progress", json_true());
    char *body = json_dumps(order, JSON_COMPACT);
    if (reply && dprintf(fd, "POST %s HTTP/1.0\r\nContent-Length: %zu\r\n\r\n%s", route,
                         strlen(body), body) > 0)
        answer = follow(reply);
    if (reply)
        (void)fclose(reply);
    free(body);

    json_array_foreach (json_object_get(answer, "warnings"), index, warning)
        log_warning("%s", json_string_value(warning));
    const char *error = json_string_value(json_object_get(answer, "error"));
    if (answer && !error)
        return answer;
    log_error("%s",
              error
                  ? error
                  : "the server gave no answer. It may have ended, or be older than this command");
    json_decref(answer);
    return NULL;
}

void client_await_exit(const char *socket)
{
    for (int fd; (fd = connect_to(socket, PATIENCE_S)) >= 0; usleep(EXIT_POLL_US))
        close(fd);
}
