/* A replica in C, on worker/worker.h alone. Each reply has the replica's pid in X-Pid.
 * Its routes are below /program:
 *
 *   /stream/N   N pieces of 64 KiB, each filled with its number, as fast as credit allows
 *   /hold       A stream that sends nothing, and ends when it is cancelled or the replica stops
 *   /counts     How many requests were cancelled, and how often a stream waited for credit
 *   /sicken     Fails every later health check
 *   /fail       Gives no reply
 *   any other   The request's body */
#include "base/alloc.h"
#include "base/list.h"
#include "worker/worker.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct echo {
    struct worker_request request;
    struct list link; /* In `held`, for /hold. */
    unsigned long sent, count;
};

static struct list held;
static unsigned cancelled, paused;
static bool is_sick;

static void add_number(struct buffer *headers, struct bytes name, size_t number)
{
    char text[24];
    snprintf(text, sizeof text, "%zu", number);
    buffer_add_sized(headers, name);
    buffer_add_sized(headers, bytes_from(text));
}

/* `body` is NULL for a stream. */
static void start_reply(struct echo *echo, const struct bytes *body)
{
    struct buffer headers = {0};

    add_number(&headers, BYTES("x-pid"), (size_t)getpid());
    if (body)
        add_number(&headers, BYTES("content-length"), body->size);
    worker_reply(&echo->request, 200, &headers);
}

static void end(struct echo *echo)
{
    worker_end(&echo->request);
    list_remove(&echo->link);
    free(echo);
}

static void answer(struct echo *echo, struct bytes body)
{
    start_reply(echo, &body);
    worker_write(&echo->request, body, true);
    end(echo);
}

static void answer_from_file(struct echo *echo)
{
    size_t size = echo->request.unread_bytes;
    char *body = alloc_resize(NULL, size);

    if (worker_read_body(&echo->request, body, size))
        end(echo);
    else
        answer(echo, (struct bytes){body, size});
    free(body);
}

static void stream(struct worker_request *request)
{
    static char piece[64 << 10];
    struct echo *echo = (struct echo *)request;

    while (echo->sent < echo->count && !worker_needs_credit(request)) {
        memset(piece, (int)(echo->sent++ % 256), sizeof piece);
        worker_write(request, BYTES_OF(piece), echo->sent == echo->count);
    }
    if (echo->sent == echo->count)
        end(echo);
    else
        paused++;
}

static void on_request(struct worker *worker, const struct worker_incoming *incoming)
{
    struct echo *echo = alloc_zeroed(1, sizeof *echo);
    char text[64];

    worker_accept(worker, &echo->request);
    list_init(&echo->link);
    snprintf(text, sizeof text, "%.*s",
             BYTES_ARGS(bytes_after(incoming->target, strlen("/program"))));
    if (!strncmp(text, "/stream/", strlen("/stream/"))) {
        echo->count = strtoul(text + strlen("/stream/"), NULL, 10);
        start_reply(echo, NULL);
        stream(&echo->request);
    } else if (!strcmp(text, "/hold")) {
        start_reply(echo, NULL);
        list_append(&held, &echo->link);
    } else if (!strcmp(text, "/counts")) {
        snprintf(text, sizeof text, "{\"cancelled\": %u, \"paused\": %u}", cancelled, paused);
        answer(echo, bytes_from(text));
    } else if (!strcmp(text, "/fail")) {
        end(echo);
    } else if (echo->request.unread_bytes) {
        answer_from_file(echo);
    } else {
        is_sick |= !strcmp(text, "/sicken");
        answer(echo, incoming->body);
    }
}

static void on_cancel(struct worker_request *request, bool is_disconnect)
{
    (void)is_disconnect;
    cancelled++;
    end((struct echo *)request);
}

static void on_control(struct worker *worker, struct bytes json)
{
    (void)worker;
    if (!bytes_equal(json, BYTES("{\"op\":\"stopping\"}")))
        return;
    LIST_EACH (echo, &held, struct echo, link) {
        worker_write(&echo->request, BYTES("stopping"), true);
        end(echo);
    }
}

static const char *check_health(void)
{
    return is_sick ? "the echo is sick" : NULL;
}

int main(void)
{
    static const struct worker_callbacks callbacks = {.on_request = on_request,
                                                      .on_cancel = on_cancel,
                                                      .on_credit = stream,
                                                      .on_control = on_control,
                                                      .check_health = check_health};
    static struct worker worker;

    list_init(&held);
    worker_start(&worker, &callbacks);
    worker_run(&worker);
    printf("the echo has drained, with %u running\n", worker.running);
    return 0;
}
