#include "cli/bench/load_generator.h"

#include "base/alloc.h"
#include "base/list.h"
#include "base/units.h"
#include "cli/common/reply_reader.h"

#include <math.h>
#include <stdlib.h>
#include <uv.h>

enum { TICK_MS = 200, READ_BYTES = 256 << 10 };

struct load_generator {
    const struct request_template *request;
    const struct load_options *options;
    struct load_result result;
    uv_loop_t loop;
    uv_timer_t timer;
    struct client *clients;
    unsigned unfinished;
    uint64_t began_ns, last_answer_ns;
};

struct client {
    uv_tcp_t socket;
    uv_connect_t connecting;
    uv_write_t writing;
    struct reply_reader reply;
    struct load_generator *generator;
    uint64_t sent_ns;
    bool is_writing, will_reconnect;
};

static void connect_client(struct client *client);

static bool is_sending(const struct load_generator *generator)
{
    return uv_hrtime() - generator->began_ns < generator->options->sending_ns;
}

static void on_closed(uv_handle_t *handle)
{
    struct client *client = CONTAINER_OF(handle, struct client, socket);

    if (client->will_reconnect)
        connect_client(client);
    else if (--client->generator->unfinished == 0)
        uv_close((uv_handle_t *)&client->generator->timer, NULL);
}

static bool is_closing(const struct client *client)
{
    return uv_is_closing((const uv_handle_t *)&client->socket);
}

static void hang_up(struct client *client, bool will_reconnect)
{
    client->will_reconnect = will_reconnect;
    uv_close((uv_handle_t *)&client->socket, on_closed);
}

static void record_failure(struct load_result *result, const char *why)
{
    if (!result->failures++)
        snprintf(result->first_failure, sizeof result->first_failure, "%s", why);
}

/* Ends a client for good, so that a server that has gone is not retried in a tight loop. */
static void give_up(struct client *client, const char *why)
{
    if (is_closing(client))
        return;
    record_failure(&client->generator->result, why);
    hang_up(client, false);
}

/* ---- Sending ---- */

static void send_next(struct client *client);

/* Ignores a write error, which the read reports: the server may refuse a request in mid-upload. */
static void on_written(uv_write_t *writing, int error)
{
    struct client *client = CONTAINER_OF(writing, struct client, writing);

    (void)error;
    client->is_writing = false;
    send_next(client);
}

static void send_request(struct client *client)
{
    const struct request_template *request = client->generator->request;
    uv_buf_t parts[] = {{request->head.memory, buffer_size(&request->head)},
                        {request->body.memory, buffer_size(&request->body)}};

    reply_reader_start(&client->reply, request->method, 0);
    client->sent_ns = uv_hrtime();
    client->is_writing = true;
    int error = uv_write(&client->writing, (uv_stream_t *)&client->socket, parts,
                         parts[1].len ? 2 : 1, on_written);
    if (error)
        give_up(client, uv_strerror(error));
}

static void send_next(struct client *client)
{
    if (is_closing(client) || !client->reply.is_complete)
        return;
    if (!is_sending(client->generator) || client->will_reconnect)
        hang_up(client, is_sending(client->generator));
    else if (!client->is_writing)
        send_request(client);
}

/* ---- Replies ---- */

static void record_reply(struct client *client)
{
    struct load_generator *generator = client->generator;

    if (reply_reader_is_2xx(&client->reply)) {
        generator->last_answer_ns = uv_hrtime();
        histogram_record(&generator->result.latency, generator->last_answer_ns - client->sent_ns);
    } else {
        char *why = reply_reader_describe(&client->reply);
        record_failure(&generator->result, why);
        free(why);
    }
    client->will_reconnect = !client->reply.keeps_alive;
}

static void on_allocate(uv_handle_t *handle, size_t suggested, uv_buf_t *room)
{
    static char memory[READ_BYTES];

    (void)handle, (void)suggested;
    *room = uv_buf_init(memory, sizeof memory);
}

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *room)
{
    struct client *client = CONTAINER_OF(stream, struct client, socket);

    if (size && !client->reply.is_complete) {
        struct bytes bytes = {room->base, size > 0 ? (size_t)size : 0};
        const char *fault = reply_reader_feed(&client->reply, bytes);
        if (fault)
            give_up(client, fault);
        if (client->reply.is_complete)
            record_reply(client);
    }
    if (size < 0 && !is_closing(client))
        client->will_reconnect = true;
    send_next(client);
}

/* ---- Running the clients ---- */

static void on_connected(uv_connect_t *connecting, int error)
{
    struct client *client = CONTAINER_OF(connecting, struct client, connecting);

    if (!error)
        error = uv_read_start((uv_stream_t *)&client->socket, on_allocate, on_read);
    if (error)
        give_up(client, uv_strerror(error));
    else
        send_request(client);
}

static void connect_client(struct client *client)
{
    const struct sockaddr *address = (const struct sockaddr *)&client->generator->request->address;

    client->will_reconnect = client->reply.is_complete = false;
    uv_tcp_init(&client->generator->loop, &client->socket);
    uv_tcp_nodelay(&client->socket, true);
    int error = uv_tcp_connect(&client->connecting, &client->socket, address, on_connected);
    if (error)
        give_up(client, uv_strerror(error));
}

static void on_timer(uv_timer_t *timer)
{
    struct load_generator *generator = CONTAINER_OF(timer, struct load_generator, timer);
    const struct load_options *options = generator->options;

    if (options->on_tick)
        options->on_tick(options->context);
    if (uv_hrtime() - generator->began_ns > units_after(options->sending_ns, options->timeout_ns))
        for (unsigned i = 0; i < options->clients; i++)
            give_up(&generator->clients[i], "no answer came in time");
}

struct load_result load_generator_run(const struct request_template *request,
                                      const struct load_options *options)
{
    struct load_generator generator = {
        .request = request,
        .options = options,
        .unfinished = options->clients,
        .began_ns = uv_hrtime(),
    };

    int error = uv_loop_init(&generator.loop);
    if (error) {
        record_failure(&generator.result, uv_strerror(error));
        return generator.result;
    }
    uv_timer_init(&generator.loop, &generator.timer);
    uv_timer_start(&generator.timer, on_timer, TICK_MS, TICK_MS);
    generator.clients = alloc_zeroed(options->clients, sizeof *generator.clients);
    for (unsigned i = 0; i < options->clients; i++) {
        generator.clients[i].generator = &generator;
        connect_client(&generator.clients[i]);
    }
    uv_run(&generator.loop, UV_RUN_DEFAULT);
    uv_loop_close(&generator.loop);

    for (unsigned i = 0; i < options->clients; i++)
        buffer_fini(&generator.clients[i].reply.body);
    free(generator.clients);
    if (generator.result.latency.count)
        generator.result.rate = (double)generator.result.latency.count /
                                units_seconds(generator.last_answer_ns - generator.began_ns);
    return generator.result;
}

/* ---- Reading a series of runs ---- */

static double best_of(const double *rates, size_t count)
{
    double best = 0;

    for (size_t i = 0; i < count; i++)
        best = fmax(best, rates[i]);
    return best;
}

size_t saturation_find(const double *rates, size_t count)
{
    double enough = 0.9 * best_of(rates, count);
    size_t step = 0;

    while (step + 1 < count && rates[step] < enough)
        step++;
    return step;
}

bool saturation_is_passed(const double *rates, size_t count)
{
    return count > 2 && best_of(rates + count - 2, 2) < 1.05 * best_of(rates, count - 2);
}
