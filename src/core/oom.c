#include "core/oom.h"

#include "core/replica.h"
#include "machine/kernel_file.h"
#include "machine/process_tree.h"
#include "policy/memory/culprit.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Values of oom_score_adj, in thousandths of all memory. The first two are added to the core's own.
 * Every Python process gives itself the last as it starts. */
enum { WITH_STATE = 100, WITHOUT_STATE = 500, VICTIM = 1000 };

/* This may fail, as under gVisor, and then the kernel goes by size. */
static bool write_score(pid_t pid, pid_t parent, void *score)
{
    char path[64];

    (void)parent;
    snprintf(path, sizeof path, "/proc/%d/oom_score_adj", pid);
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    dprintf(fd, "%ld", *(long *)score);
    close(fd);
    return true;
}

/* Sets the score of a process and its descendants. */
static void set_score(pid_t pid, long score)
{
    score = score < VICTIM ? score : VICTIM;
    if (write_score(pid, 0, &score))
        process_tree_walk("", pid, write_score, &score);
}

static void set_usual_score(const struct replica *replica)
{
    bool has_state = replica->deployment->planned->resources.keeps_state;
    char ours[16];

    if (replica->planned->footprint.is_too_large) /* It may go on growing as it drains. */
        set_score(replica->process->pid, VICTIM);
    else if (kernel_file_read("/proc/self", "oom_score_adj", ours, sizeof ours))
        set_score(replica->process->pid,
                  strtol(ours, NULL, 10) + (has_state ? WITH_STATE : WITHOUT_STATE));
}

void oom_rank(const struct replica *replica)
{
    if (replica->process->pid != replica->deployment->deployments->oom_victim)
        set_usual_score(replica);
}

void oom_choose_victim(struct deployments *deployments, uint64_t now_ns)
{
    const struct plan_replica *planned = culprit_find_for_oom(
        &deployments->plan, launcher_is_importing(&deployments->launcher), now_ns);
    const struct replica *victim = planned ? planned->owner : NULL;
    pid_t pid = victim && victim->process ? victim->process->pid : 0;
    pid_t former = deployments->oom_victim;

    if (pid == former)
        return;
    deployments->oom_victim = pid;
    if (pid)
        set_score(pid, VICTIM);
    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        LIST_EACH (replica, &deployment->replicas, struct replica, link)
            if (former && replica->state > REPLICA_LOADING && replica->process &&
                replica->process->pid == former)
                set_usual_score(replica);
}
