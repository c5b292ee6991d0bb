#include "base/sink.h"

#include "base/alloc.h"
#include "base/buffer.h"
#include "base/log.h"

#include <errno.h>
#include <limits.h>
#include <malloc.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { PAUSE_NS = 5000000, BUSY_PAUSE_NS = 50000000, LAST_SECONDS_MAX = 10 };
enum { FILLING_BYTES = SINK_BYTES_MAX / 16 };

struct sink {
    int fd;
    bool is_file; /* A regular file takes a write of any size atomically. */
    pthread_t thread;
    struct buffer writing; /* Only the thread touches this. */
    atomic_bool has_written;
    sem_t is_filling; /* Ends the thread's pause early, so that a burst is not dropped. */

    pthread_mutex_t mutex; /* Guards the fields below. */
    pthread_cond_t changed;
    struct buffer waiting;
    size_t dropped;
    bool closing;
};

/* Returns the size of the next write: whole lines, and no more than a pipe takes atomically, so
 * that other writers' output does not land inside a line. */
static size_t next_piece(struct bytes text)
{
    if (text.size <= PIPE_BUF)
        return text.size;
    const char *end = memrchr(text.data, '\n', PIPE_BUF);
    return end ? (size_t)(end + 1 - text.data) : PIPE_BUF;
}

static void write_out(struct sink *sink, struct bytes text)
{
    while (text.size) {
        ssize_t written = write(sink->fd, text.data, sink->is_file ? text.size : next_piece(text));
        if (written >= 0) {
            text = bytes_after(text, (size_t)written);
            sink->has_written = true;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = sink->fd, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return;
        }
    }
}

static void *run(void *argument)
{
    struct sink *sink = argument;

    for (;;) {
        pthread_mutex_lock(&sink->mutex);
        while (!buffer_size(&sink->waiting) && !sink->closing) {
            /* Release large buffers while idle. */
            buffer_clear(&sink->waiting);
            buffer_clear(&sink->writing);
            pthread_cond_wait(&sink->changed, &sink->mutex);
        }
        buffer_swap(&sink->waiting, &sink->writing);
        size_t dropped = sink->dropped;
        bool closing = sink->closing;
        sink->dropped = 0;
        pthread_mutex_unlock(&sink->mutex);

        if (dropped) {
            char *message = alloc_format(
                "%zu lines were dropped, because nothing read this output fast enough", dropped);
            log_add_line(&sink->writing, LOG_WARNING, message);
            free(message);
        }
        bool is_busy = buffer_size(&sink->writing) > PIPE_BUF;
        write_out(sink, buffer_bytes(&sink->writing));
        buffer_consume(&sink->writing, buffer_size(&sink->writing));
        if (closing)
            return NULL;

        /* Pause, so that under load lines are written in batches and need no wake-up each. */
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_nsec += is_busy ? BUSY_PAUSE_NS : PAUSE_NS;
        until.tv_sec += until.tv_nsec / 1000000000;
        until.tv_nsec %= 1000000000;
        sem_timedwait(&sink->is_filling, &until);
    }
}

pthread_t sink_start_thread(void *(*body)(void *), void *argument)
{
    pthread_t thread;
    sigset_t all, before;

    /* Keep to one malloc arena, since malloc_trim() does not shrink a thread's own. */
    mallopt(M_ARENA_MAX, 1);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, body, argument)) {
        fputs("hotdesk: error: cannot start a thread: see ulimit -u\n", stderr);
        exit(EXIT_FAILURE);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return thread;
}

struct sink *sink_new(int fd)
{
    struct sink *sink = alloc_zeroed(1, sizeof *sink);
    struct stat status;

    sink->fd = fd;
    sink->is_file = !fstat(fd, &status) && S_ISREG(status.st_mode);
    pthread_mutex_init(&sink->mutex, NULL);
    pthread_cond_init(&sink->changed, NULL);
    sem_init(&sink->is_filling, 0, 0);
    sink->thread = sink_start_thread(run, sink);
    return sink;
}

void sink_write(struct sink *sink, struct bytes lines)
{
    pthread_mutex_lock(&sink->mutex);
    size_t size = buffer_size(&sink->waiting);
    if (size < FILLING_BYTES && size + lines.size >= FILLING_BYTES)
        sem_post(&sink->is_filling);
    if (size < SINK_BYTES_MAX)
        buffer_add(&sink->waiting, lines);
    else
        for (struct bytes line; bytes_split(&lines, '\n', &line);)
            sink->dropped++;
    pthread_mutex_unlock(&sink->mutex);
    pthread_cond_signal(&sink->changed);
}

void sink_free(struct sink *sink)
{
    pthread_mutex_lock(&sink->mutex);
    sink->closing = true;
    pthread_mutex_unlock(&sink->mutex);
    pthread_cond_signal(&sink->changed);

    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    for (int seconds = 1;; seconds++) {
        sink->has_written = false;
        deadline.tv_sec++;
        if (!pthread_timedjoin_np(sink->thread, NULL, &deadline))
            break;
        if (!sink->has_written || seconds == LAST_SECONDS_MAX)
            return; /* The thread is in write(), and keeps the sink until the process exits. */
    }
    buffer_fini(&sink->waiting);
    buffer_fini(&sink->writing);
    free(sink);
}
