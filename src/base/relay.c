#include "base/relay.h"

#include "base/log.h"
#include "base/sink.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

/* A pipe's capacity, so that no read splits a line that was written whole. */
enum { READ_BYTES = 64 << 10 };

/* Reads after relay_stop(): enough to empty a terminal, but bounded, as an orphan may write on. */
enum { LAST_READS_MAX = 64 };

static struct relay {
    struct sink *sink; /* NULL if there is no relay. */
    int read_fd, child_fd, stop_fd;
    pthread_t thread;
} output, errors;

static bool is_merged; /* Stdout and stderr are one file, so one relay keeps their order. */

static int open_terminal(int like_fd, int ends[2])
{
    struct termios modes;
    struct winsize size;

    ends[0] = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (ends[0] < 0)
        return -1;
    ends[1] = unlockpt(ends[0]) ? -1 : open(ptsname(ends[0]), O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (ends[1] < 0) {
        close(ends[0]);
        return -1;
    }
    tcgetattr(ends[1], &modes);
    cfmakeraw(&modes); /* The real terminal translates line ends. */
    tcsetattr(ends[1], TCSANOW, &modes);
    if (!ioctl(like_fd, TIOCGWINSZ, &size))
        ioctl(ends[1], TIOCSWINSZ, &size);
    return 0;
}

static void *run(void *argument)
{
    struct relay *relay = argument;
    char text[READ_BYTES];

    for (int last_reads = LAST_READS_MAX; last_reads;) {
        struct pollfd sources[] = {{relay->read_fd, POLLIN, 0}, {relay->stop_fd, POLLIN, 0}};
        poll(sources, 2, -1);
        ssize_t size = read(relay->read_fd, text, sizeof text);
        if (size > 0)
            sink_write(relay->sink, (struct bytes){text, (size_t)size});
        if (sources[1].revents)
            last_reads = size > 0 ? last_reads - 1 : 0;
    }
    return NULL;
}

static void start(struct relay *relay, int fd, const struct stat *status)
{
    int ends[2];

    if (S_ISREG(status->st_mode))
        return;
    relay->stop_fd = eventfd(0, EFD_CLOEXEC);
    if (relay->stop_fd < 0 ||
        ((!isatty(fd) || open_terminal(fd, ends)) && pipe2(ends, O_CLOEXEC))) {
        log_error("cannot make a pipe for the replicas' output: %s", strerror(errno));
        exit(EXIT_FAILURE);
    }
    relay->read_fd = ends[0];
    relay->child_fd = ends[1];
    fcntl(relay->read_fd, F_SETFL, O_NONBLOCK);
    relay->sink = sink_new(fd);
    relay->thread = sink_start_thread(run, relay);
}

void relay_start(void)
{
    struct stat out = {0}, err = {0};

    fstat(STDOUT_FILENO, &out);
    fstat(STDERR_FILENO, &err);
    is_merged = out.st_dev == err.st_dev && out.st_ino == err.st_ino;
    start(&errors, STDERR_FILENO, &err);
    if (!is_merged)
        start(&output, STDOUT_FILENO, &out);
}

int relay_child_fd(int fd)
{
    const struct relay *relay = fd == STDERR_FILENO || is_merged ? &errors : &output;
    return relay->sink ? relay->child_fd : fd;
}

static void stop(struct relay *relay)
{
    if (!relay->sink)
        return;
    eventfd_write(relay->stop_fd, 1);
    pthread_join(relay->thread, NULL);
    close(relay->read_fd);
    close(relay->child_fd);
    close(relay->stop_fd);
    sink_free(relay->sink);
    relay->sink = NULL;
}

void relay_stop(void)
{
    stop(&output);
    stop(&errors);
}
