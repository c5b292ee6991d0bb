#include "cli/bench/load_generator.h"

#include "base/alloc.h"
#include "base/list.h"
#include "base/units.h"

#include <llhttp.h>
#include <stdlib.h>
#include <uv.h>

enum { TICK_MS = 200, READ_BYTES = 256 << 10 };

struct load_generator {
    const struct request_template *request;
    const struct load_options *order;
    struct load_result result;
    uv_loop_t loop;
    uv_timer_t timer;
    llhttp_settings_t settings;
    struct client *clients;
    unsigned unfinished;
    uint64_t began_ns, last_answer_ns;
};

struct client {
    uv_tcp_t socket;
    uv_connect_t connecting;
    uv_write_t writing;
    llhttp_t parser;
    struct load_generator *generator;
    uint64_t sent_ns;
    bool is_writing, is_answered, will_reconnect;
    struct buffer excerpt; /* Of a failure's body. */
};

static void connect_client(struct client *client);

static bool is_sending(const struct load_generator *generator)
{
    return uv_hrtime() - generator->began_ns < generator->order->sending_ns;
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

static void note_failure(struct load_result *result, int status, struct bytes text)
{
    struct buffer line = {0};

    if (result->failures++)
        return;
    if (status)
        buffer_add_format(&line, "status %d: ", status);
    buffer_add_escaped(&line, text);
    snprintf(result->first_failure, sizeof result->first_failure, "%.*s",
             BYTES_ARGS(buffer_bytes(&line)));
    buffer_fini(&line);
}

/* It sends no more, or a server that has gone would be asked in a tight loop. */
static void give_up(struct client *client, const char *why)
{
    if (is_closing(client))
        return;
    note_failure(&client->generator->result, 0, bytes_from(why));
    hang_up(client, false);
}

/* ---- Sending ---- */

static void go_on(struct client *client);

/* A refusal may come before the body has left, so a failed write is left for the read to report. */
static void on_written(uv_write_t *writing, int error)
{
    struct client *client = CONTAINER_OF(writing, struct client, writing);

    (void)error;
    client->is_writing = false;
    go_on(client);
}

static uv_buf_t as_part(const struct buffer *buffer)
{
    return uv_buf_init(buffer->memory, (unsigned)buffer_size(buffer));
}

static void send_sample(struct client *client)
{
    const struct request_template *request = client->generator->request;
    uv_buf_t parts[] = {as_part(&request->head), as_part(&request->body)};

    llhttp_init(&client->parser, HTTP_RESPONSE, &client->generator->settings);
    buffer_clear(&client->excerpt);
    client->sent_ns = uv_hrtime();
    client->is_answered = false;
    client->is_writing = true;
    int error = uv_write(&client->writing, (uv_stream_t *)&client->socket, parts,
                         parts[1].len ? 2 : 1, on_written);
    if (error)
        give_up(client, uv_strerror(error));
}

static void go_on(struct client *client)
{
    if (is_closing(client) || !client->is_answered)
        return;
    if (!is_sending(client->generator) || client->will_reconnect)
        hang_up(client, is_sending(client->generator));
    else if (!client->is_writing)
        send_sample(client);
}

/* ---- Answers ---- */

static bool is_success(const llhttp_t *parser)
{
    return parser->status_code / 100 == 2;
}

static int on_head(llhttp_t *parser)
{
    const struct client *client = CONTAINER_OF(parser, struct client, parser);
    return !strcmp(client->generator->request->method, "HEAD"); /* 1 says that no body follows. */
}

static int on_body(llhttp_t *parser, const char *data, size_t size)
{
    struct buffer *excerpt = &CONTAINER_OF(parser, struct client, parser)->excerpt;

    if (!is_success(parser))
        buffer_add(excerpt, (struct bytes){
                                data, units_min(size, LOAD_EXCERPT_BYTES - buffer_size(excerpt))});
    return 0;
}

static int on_answer(llhttp_t *parser)
{
    struct client *client = CONTAINER_OF(parser, struct client, parser);
    struct load_generator *generator = client->generator;

    if (parser->status_code < 200)
        return 0;
    if (is_success(parser)) {
        generator->last_answer_ns = uv_hrtime();
        histogram_record(&generator->result.latency, generator->last_answer_ns - client->sent_ns);
    } else {
        note_failure(&generator->result, parser->status_code, buffer_bytes(&client->excerpt));
    }
    client->is_answered = true;
    client->will_reconnect = !llhttp_should_keep_alive(parser);
    return 0;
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

    if (size == UV_EOF)
        llhttp_finish(&client->parser);
    if (size < 0 && client->is_answered)
        client->will_reconnect = true;
    else if (size < 0)
        give_up(client, "the server closed the connection before its answer had ended");
    else if (llhttp_execute(&client->parser, room->base, (size_t)size) != HPE_OK)
        give_up(client, "the answer is not HTTP");
    go_on(client);
}

/* ---- The crowd ---- */

static void on_connected(uv_connect_t *connecting, int error)
{
    struct client *client = CONTAINER_OF(connecting, struct client, connecting);

    if (!error)
        error = uv_read_start((uv_stream_t *)&client->socket, on_allocate, on_read);
    if (error)
        give_up(client, uv_strerror(error));
    else
        send_sample(client);
}

static void connect_client(struct client *client)
{
    const struct sockaddr *address = (const struct sockaddr *)&client->generator->request->address;

    client->will_reconnect = client->is_answered = false;
    uv_tcp_init(&client->generator->loop, &client->socket);
    uv_tcp_nodelay(&client->socket, true);
    int error = uv_tcp_connect(&client->connecting, &client->socket, address, on_connected);
    if (error)
        give_up(client, uv_strerror(error));
}

static void on_timer(uv_timer_t *timer)
{
    struct load_generator *generator = CONTAINER_OF(timer, struct load_generator, timer);
    const struct load_options *order = generator->order;

    if (order->on_tick)
        order->on_tick(order->context);
    if (uv_hrtime() - generator->began_ns > units_after(order->sending_ns, order->patience_ns))
        for (unsigned i = 0; i < order->clients; i++)
            give_up(&generator->clients[i], "no answer came in time");
}

struct load_result load_generator_run(const struct request_template *request,
                                      const struct load_options *order)
{
    struct load_generator generator = {
        .request = request,
        .order = order,
        .settings = {.on_headers_complete = on_head,
                     .on_body = on_body,
                     .on_message_complete = on_answer},
        .unfinished = order->clients,
        .began_ns = uv_hrtime(),
    };

    int error = uv_loop_init(&generator.loop);
    if (error) {
        note_failure(&generator.result, 0, bytes_from(uv_strerror(error)));
        return generator.result;
    }
    uv_timer_init(&generator.loop, &generator.timer);
    uv_timer_start(&generator.timer, on_timer, TICK_MS, TICK_MS);
    generator.clients = alloc_zeroed(order->clients, sizeof *generator.clients);
    for (unsigned i = 0; i < order->clients; i++) {
        generator.clients[i].generator = &generator;
        connect_client(&generator.clients[i]);
    }
    uv_run(&generator.loop, UV_RUN_DEFAULT);
    uv_loop_close(&generator.loop);

    for (unsigned i = 0; i < order->clients; i++)
        buffer_fini(&generator.clients[i].excerpt);
    free(generator.clients);
    if (generator.result.latency.count)
        generator.result.rate = (double)generator.result.latency.count /
                                units_seconds(generator.last_answer_ns - generator.began_ns);
    return generator.result;
}
