#include "cli/trial.h"

#include "base/alloc.h"
#include "base/buffer.h"
#include "base/log.h"
#include "cli/client.h"
#include "cli/field.h"
#include "server/ports/rendezvous.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LOG_TAIL_BYTES = 16 << 10 };

static _Noreturn void become_server(const struct trial *trial, json_t *words, pid_t parent)
{
    /* These beat a config file, whose ports may be in use and whose queue may refuse our crowd. */
    static const char *const fixed[] = {
        "--host=127.0.0.1", "--port=0",          "--admin-host=127.0.0.1",
        "--admin-port=0",   "--no-access-log",   "--drain-timeout=1",
        "--agent-port=0",   "--log-format=text", "--max-queued-requests=100000",
    };
    size_t count = 0, fixed_count = sizeof fixed / sizeof *fixed;
    const char **all =
        (const char **)alloc_zeroed(json_array_size(words) + fixed_count + 3, sizeof *all);

    all[count++] = "hotdesk";
    all[count++] = "run";
    for (size_t i = 0; i < json_array_size(words); i++)
        all[count++] = json_string_value(json_array_get(words, i));
    for (size_t i = 0; i < fixed_count; i++)
        all[count++] = fixed[i];

    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(fileno(trial->log), STDOUT_FILENO);
    dup2(fileno(trial->log), STDERR_FILENO);
    setenv("HOTDESK_RUNTIME_DIR", trial->folder, 1);
    if (!prctl(PR_SET_PDEATHSIG, SIGTERM) && getppid() == parent)
        execv("/proc/self/exe", (char **)all);
    _exit(EXIT_FAILURE);
}

bool trial_start(struct trial *trial, json_t *words)
{
    pid_t parent = getpid();

    *trial = (struct trial){.log = tmpfile(), .folder = rendezvous_trials_folder()};
    if (!trial->log || !trial->folder || (trial->pid = fork()) < 0) {
        log_error("cannot start a server to try: %s",
                  trial->folder ? strerror(errno) : "there is no folder for its socket");
        trial->pid = 0;
        trial_stop(trial);
        return false;
    }
    if (!trial->pid)
        become_server(trial, words, parent);
    return true;
}

json_t *trial_status(struct trial *trial)
{
    if (trial->pid && waitpid(trial->pid, NULL, WNOHANG) == trial->pid)
        trial->pid = 0;

    json_t *status = trial->pid ? client_peek(trial->folder, trial->pid) : NULL;
    if (!strcmp(field_text(status, "state", ""), "serving"))
        return status;
    json_decref(status);
    return NULL;
}

char *trial_read_error(struct trial *trial)
{
    static const char mark[] = "hotdesk: error: ";
    char tail[LOG_TAIL_BYTES];
    off_t size = lseek(fileno(trial->log), 0, SEEK_CUR);
    ssize_t got = pread(fileno(trial->log), tail, sizeof tail - 1,
                        size >= LOG_TAIL_BYTES ? size - LOG_TAIL_BYTES + 1 : 0);

    while (got > 0 && tail[got - 1] == '\n')
        got--;
    tail[got > 0 ? got : 0] = '\0';
    const char *error = strstr(tail, mark);
    return alloc_string(error ? error + strlen(mark) : tail);
}

void trial_stop(struct trial *trial)
{
    if (trial->pid && !kill(trial->pid, SIGTERM))
        waitpid(trial->pid, NULL, 0);
    if (trial->log)
        fclose(trial->log);
    free(trial->folder);
    *trial = (struct trial){0};
}
