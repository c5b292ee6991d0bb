#include "cli/bench/trial_server.h"

#include "admin/discovery.h"
#include "base/alloc.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/common/client.h"
#include "cli/common/field.h"
#include "cli/common/output.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LOG_TAIL_BYTES = 16 << 10 };

static _Noreturn void exec_server(const struct trial_server *server, json_t *words, pid_t parent)
{
    /* These override a config file, whose ports may be in use and whose queue may be too short. */
    static const char *const fixed[] = {
        "--host=127.0.0.1", "--port=0",          "--admin-host=127.0.0.1",
        "--admin-port=0",   "--no-access-log",   "--drain-timeout=1",
        "--agent-port=0",   "--log-format=text", "--max-queued-requests=100000",
    };
    size_t count = 0;
    const char **all =
        (const char **)alloc_zeroed(json_array_size(words) + COUNT_OF(fixed) + 3, sizeof *all);

    all[count++] = "hotdesk";
    all[count++] = "run";
    for (size_t i = 0; i < json_array_size(words); i++)
        all[count++] = json_string_value(json_array_get(words, i));
    for (size_t i = 0; i < COUNT_OF(fixed); i++)
        all[count++] = fixed[i];

    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(fileno(server->log), STDOUT_FILENO);
    dup2(fileno(server->log), STDERR_FILENO);
    setenv("HOTDESK_RUNTIME_DIR", server->folder, 1);
    if (!prctl(PR_SET_PDEATHSIG, SIGTERM) && getppid() == parent)
        execv("/proc/self/exe", (char **)all);
    _exit(EXIT_FAILURE);
}

bool trial_server_start(struct trial_server *server, json_t *words)
{
    pid_t parent = getpid();

    *server = (struct trial_server){.log = tmpfile(), .folder = discovery_folder(true)};
    if (!server->log || !server->folder || (server->pid = fork()) < 0) {
        log_error("cannot start a server to try: %s",
                  server->folder ? strerror(errno) : "there is no folder for its socket");
        server->pid = 0;
        trial_server_stop(server);
        return false;
    }
    if (!server->pid)
        exec_server(server, words, parent);
    return true;
}

json_t *trial_server_status(struct trial_server *server)
{
    if (server->pid && waitpid(server->pid, NULL, WNOHANG) == server->pid)
        server->pid = 0;

    json_t *status = server->pid ? client_get_status_of(server->folder, server->pid) : NULL;
    if (field_is(status, "state", "serving"))
        return status;
    json_decref(status);
    return NULL;
}

char *trial_server_read_error(struct trial_server *server)
{
    static const char mark[] = "hotdesk: error: ";
    char tail[LOG_TAIL_BYTES];
    off_t size = lseek(fileno(server->log), 0, SEEK_CUR);
    ssize_t got = pread(fileno(server->log), tail, sizeof tail - 1,
                        size >= LOG_TAIL_BYTES ? size - LOG_TAIL_BYTES + 1 : 0);

    while (got > 0 && tail[got - 1] == '\n')
        got--;
    tail[got > 0 ? got : 0] = '\0';
    const char *error = strstr(tail, mark);
    if (error)
        return alloc_string(error + strlen(mark));

    const char *last_line = strrchr(tail, '\n');
    return alloc_format("its server ended, after printing: %s",
                        output_escape(last_line ? last_line + 1 : tail));
}

void trial_server_stop(struct trial_server *server)
{
    if (server->pid && !kill(server->pid, SIGTERM))
        waitpid(server->pid, NULL, 0);
    if (server->log)
        fclose(server->log);
    free(server->folder);
    *server = (struct trial_server){0};
}
