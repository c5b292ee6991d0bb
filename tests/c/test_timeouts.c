/* A connection's timeouts, over a real socket, with time simulated by moving timestamps back. */
#include "http/h1/listener.h"

#include "base/alloc.h"
#include "check.h"
#include "http/h1/output.h"
#include "http/h1/timeouts.h"

#include <stdlib.h>
#include <unistd.h>

#define HEAD "POST / HTTP/1.1\r\nHost: h\r\n"

struct fixture {
    uv_loop_t loop;
    struct listener listener;
    struct connection *connection;
    int client;
    bool saw_gone, is_crowded;
};

static void on_gone(struct stream *stream)
{
    ((struct fixture *)stream->owner)->saw_gone = true;
}

static void on_request(struct stream *stream)
{
    static const struct stream_events events = {.on_gone = on_gone};

    stream->events = &events;
}

static int set_up(void **state)
{
    static const struct stream_handler handler = {.on_request = on_request};
    struct fixture *fixture = *state = alloc_zeroed(1, sizeof *fixture);
    struct sockaddr_in address;

    uv_loop_init(&fixture->loop);
    listener_init(&fixture->listener, &fixture->loop, &handler, fixture);
    assert_int_equal(listener_bind(&fixture->listener, "127.0.0.1", 0), 0);
    assert_int_equal(listener_open(&fixture->listener), 0);
    uv_ip4_addr("127.0.0.1", fixture->listener.port, &address);
    fixture->client = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(fixture->client, (struct sockaddr *)&address, sizeof address), 0);
    uv_run(&fixture->loop, UV_RUN_ONCE);
    fixture->connection = LIST_FIRST(&fixture->listener.connections, struct connection, link);
    uv_timer_stop(&fixture->listener.sweep); /* Only the test makes time pass. */
    return 0;
}

static int tear_down(void **state)
{
    struct fixture *fixture = *state;

    listener_fini(&fixture->listener);
    uv_run(&fixture->loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&fixture->loop), 0);
    close(fixture->client);
    free(fixture);
    return 0;
}

static void send_text(struct fixture *fixture, const char *text)
{
    assert_int_equal(write(fixture->client, text, strlen(text)), strlen(text));
    uv_run(&fixture->loop, UV_RUN_ONCE);
}

/* Advances time, and returns the new state. The loop's own clock stands still. */
static enum connection_state advance(struct fixture *fixture, uint64_t duration_ns)
{
    fixture->connection->since_ms -= duration_ns / MS(1);
    fixture->connection->progress.moved_ms -= duration_ns / MS(1);
    fixture->connection->last_input_ms -= duration_ns / MS(1);
    fixture->connection->began_ns -= fixture->connection->began_ns ? duration_ns : 0;
    timeouts_check(fixture->connection, fixture->is_crowded);
    listener_flush(&fixture->listener);
    return fixture->connection->state;
}

static void expect_408_and_then_the_end(struct fixture *fixture)
{
    char reply[] = "HTTP/1.1 ???";

    assert_int_equal(recv(fixture->client, reply, strlen(reply), MSG_WAITALL), strlen(reply));
    assert_string_equal(reply, "HTTP/1.1 408");
    while (progress_undelivered_bytes(connection_fd(fixture->connection)))
        usleep(1000); /* The client's kernel may delay its acknowledgement. */
    assert_int_equal(advance(fixture, TIMEOUTS_LINGER_NS), CONNECTION_LINGERING);
    assert_int_equal(advance(fixture, MS(1)), CONNECTION_CLOSED);
}

static void an_idle_connection_is_closed_even_if_it_sends_blank_lines(void **state)
{
    assert_int_equal(advance(*state, LISTENER_KEEP_ALIVE_NS / 2), CONNECTION_IDLE);
    send_text(*state, "\r\n");
    assert_int_equal(advance(*state, LISTENER_KEEP_ALIVE_NS / 2 + MS(1)), CONNECTION_CLOSED);
}

static void a_head_that_trickles_in_gets_no_more_time(void **state)
{
    send_text(*state, HEAD);
    assert_int_equal(advance(*state, TIMEOUTS_HEAD_NS / 2), CONNECTION_READING);
    send_text(*state, "A: b\r\n");
    assert_int_equal(advance(*state, TIMEOUTS_HEAD_NS / 2 + MS(1)), CONNECTION_LINGERING);
    expect_408_and_then_the_end(*state);
}

static void a_body_may_take_any_time_as_long_as_it_moves(void **state)
{
    send_text(*state, HEAD "Content-Length: 9\r\n\r\n");
    for (int i = 0; i < 3; i++) {
        send_text(*state, "x");
        assert_int_equal(advance(*state, TIMEOUTS_STALL_NS / 2), CONNECTION_READING);
    }
    assert_int_equal(advance(*state, TIMEOUTS_STALL_NS / 2 + MS(1)), CONNECTION_LINGERING);
    expect_408_and_then_the_end(*state);
}

static void a_handler_may_take_any_time(void **state)
{
    send_text(*state, HEAD "\r\n");
    assert_int_equal(advance(*state, SECONDS(86400)), CONNECTION_HANDLING);
}

static void a_crowded_port_closes_an_idle_connection_sooner(void **state)
{
    struct fixture *fixture = *state;

    assert_int_equal(advance(fixture, TIMEOUTS_CROWDED_NS + MS(1)), CONNECTION_IDLE);
    fixture->is_crowded = true;
    assert_int_equal(advance(fixture, 0), CONNECTION_CLOSED);
}

static void a_crowded_port_refuses_a_slow_head_sooner(void **state)
{
    ((struct fixture *)*state)->is_crowded = true;
    send_text(*state, HEAD);
    assert_int_equal(advance(*state, TIMEOUTS_CROWDED_NS), CONNECTION_READING);
    assert_int_equal(advance(*state, MS(1)), CONNECTION_LINGERING);
    expect_408_and_then_the_end(*state);
}

static void a_crowded_port_keeps_a_slow_body_but_not_a_trickle(void **state)
{
    char piece[10 * 2 * TIMEOUTS_CROWDED_BYTES_PER_S] = {0};

    ((struct fixture *)*state)->is_crowded = true;
    send_text(*state, HEAD "Content-Length: 60000\r\n\r\n");
    send_text(*state, memset(piece, 'x', sizeof piece - 1));
    assert_int_equal(advance(*state, SECONDS(10)), CONNECTION_READING);
    send_text(*state, "x");
    assert_int_equal(advance(*state, SECONDS(20)), CONNECTION_LINGERING);
}

static void a_refused_client_may_go_on_sending_for_a_while(void **state)
{
    uint64_t lingered_ns = 0;

    send_text(*state, HEAD "Content-Length: 999999999\r\n\r\n");
    assert_int_equal(advance(*state, 0), CONNECTION_LINGERING);
    do {
        send_text(*state, "x");
        lingered_ns += TIMEOUTS_LINGER_NS;
    } while (advance(*state, TIMEOUTS_LINGER_NS) == CONNECTION_LINGERING);
    assert_in_range(lingered_ns, TIMEOUTS_LINGER_MAX_NS / 2, 2 * TIMEOUTS_LINGER_MAX_NS);
}

/* Sends a stream until some of it has to wait. */
static void back_up(struct fixture *fixture)
{
    static const char piece[1 << 20];
    struct reply_head head = {200, BYTES("")};

    if (fixture->connection->state == CONNECTION_IDLE) {
        send_text(fixture, HEAD "\r\n");
        assert_null(output_start_reply(&fixture->connection->stream, &head, STREAM_SIZE_UNKNOWN));
    }
    while (!buffer_size(&fixture->connection->writing)) {
        assert_null(output_send(&fixture->connection->stream, BYTES_OF(piece), false));
        listener_flush(&fixture->listener);
    }
}

static void read_reply(struct fixture *fixture, size_t size)
{
    char piece[1 << 10];

    for (size_t taken = 0; taken < size; taken += sizeof piece) {
        uv_run(&fixture->loop, UV_RUN_NOWAIT);
        back_up(fixture);
        assert_int_equal(recv(fixture->client, piece, sizeof piece, MSG_WAITALL), sizeof piece);
    }
}

/* The result may be high: what the kernel still delivers counts as progress. */
static unsigned count_seconds_until_dropped(struct fixture *fixture)
{
    unsigned seconds = 1;

    while (advance(fixture, SECONDS(1)) == CONNECTION_HANDLING)
        assert_true(++seconds < 100000);
    assert_true(fixture->saw_gone);
    return seconds;
}

static void a_client_that_reads_nothing_is_dropped(void **state)
{
    back_up(*state);
    assert_true(SECONDS(count_seconds_until_dropped(*state)) >= TIMEOUTS_STALL_NS);
}

static void a_reader_gets_the_time_to_empty_its_buffers(void **state)
{
    read_reply(*state, KIB(400));
    assert_true(SECONDS(count_seconds_until_dropped(*state)) >=
                TIMEOUTS_STALL_NS + SECONDS(KIB(390) / PROGRESS_SLOW_BYTES_PER_S));
}

static void a_reader_on_this_machine_is_seen_through_its_buffers(void **state)
{
    struct fixture *fixture = *state;

    back_up(fixture);
    for (int i = 0; i < 3 && !fixture->connection->progress.knows_unread; i++)
        advance(fixture, SECONDS(15));
    if (!fixture->connection->progress.knows_unread)
        skip();                    /* This kernel has no sock_diag. */
    for (int i = 0; i < 20; i++) { /* Far too little to open its window. */
        read_reply(fixture, KIB(1));
        assert_int_equal(advance(fixture, SECONDS(20)), CONNECTION_HANDLING);
    }
}

static void a_reply_is_not_held_beyond_its_limit(void **state)
{
    struct fixture *fixture = *state;
    struct reply_head head = {200, BYTES("")};
    struct bytes huge = {"", STREAM_UNSENT_BYTES_MAX}; /* It is refused unread. */

    send_text(fixture, HEAD "\r\n");
    assert_null(output_start_reply(&fixture->connection->stream, &head, STREAM_SIZE_UNKNOWN));
    assert_non_null(
        strstr(output_send(&fixture->connection->stream, huge, false), "more than 2 GiB"));
}

#define FIXTURE_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(an_idle_connection_is_closed_even_if_it_sends_blank_lines),
        FIXTURE_TEST(a_head_that_trickles_in_gets_no_more_time),
        FIXTURE_TEST(a_body_may_take_any_time_as_long_as_it_moves),
        FIXTURE_TEST(a_handler_may_take_any_time),
        FIXTURE_TEST(a_crowded_port_closes_an_idle_connection_sooner),
        FIXTURE_TEST(a_crowded_port_refuses_a_slow_head_sooner),
        FIXTURE_TEST(a_crowded_port_keeps_a_slow_body_but_not_a_trickle),
        FIXTURE_TEST(a_refused_client_may_go_on_sending_for_a_while),
        FIXTURE_TEST(a_client_that_reads_nothing_is_dropped),
        FIXTURE_TEST(a_reader_gets_the_time_to_empty_its_buffers),
        FIXTURE_TEST(a_reader_on_this_machine_is_seen_through_its_buffers),
        FIXTURE_TEST(a_reply_is_not_held_beyond_its_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
