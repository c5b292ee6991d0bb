/* A connection's timeouts, over a real socket, with time made to pass by moving its past. */
#include "http/h1/listener.h"

#include "base/alloc.h"
#include "check.h"
#include "http/h1/timeouts.h"

#include <stdlib.h>
#include <unistd.h>

#define HEAD "POST / HTTP/1.1\r\nHost: h\r\n"

struct scene {
    uv_loop_t loop;
    struct listener listener;
    struct connection *connection;
    int client;
    bool was_told_gone, is_crowded;
};

static void on_request(struct connection *connection)
{
    (void)connection;
}

static void on_gone(struct connection *connection)
{
    ((struct scene *)connection->group->owner)->was_told_gone = true;
}

static int set_up(void **state)
{
    static const struct http_handler handler = {on_request, on_gone};
    struct scene *scene = *state = alloc_zeroed(1, sizeof *scene);
    struct sockaddr_in address;

    uv_loop_init(&scene->loop);
    listener_init(&scene->listener, &scene->loop, &handler, scene);
    assert_int_equal(listener_bind(&scene->listener, "127.0.0.1", 0), 0);
    assert_int_equal(listener_open(&scene->listener), 0);
    uv_ip4_addr("127.0.0.1", scene->listener.port, &address);
    scene->client = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(scene->client, (struct sockaddr *)&address, sizeof address), 0);
    uv_run(&scene->loop, UV_RUN_ONCE);
    scene->connection = LIST_FIRST(&scene->listener.connections.all, struct connection, link);
    uv_timer_stop(&scene->listener.sweep); /* Only the test makes time pass. */
    return 0;
}

static int tear_down(void **state)
{
    struct scene *scene = *state;

    listener_fini(&scene->listener);
    uv_run(&scene->loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&scene->loop), 0);
    close(scene->client);
    free(scene);
    return 0;
}

static void say(struct scene *scene, const char *text)
{
    assert_int_equal(write(scene->client, text, strlen(text)), strlen(text));
    uv_run(&scene->loop, UV_RUN_ONCE);
}

/* Returns the state afterwards. The loop does not run, so its clock stands still meanwhile. */
static enum connection_state pass(struct scene *scene, uint64_t duration_ns)
{
    scene->connection->since_ms -= duration_ns / MS(1);
    scene->connection->progress.moved_ms -= duration_ns / MS(1);
    scene->connection->heard_ms -= duration_ns / MS(1);
    scene->connection->began_ns -= scene->connection->began_ns ? duration_ns : 0;
    timeouts_check(scene->connection, scene->is_crowded);
    listener_flush(&scene->listener);
    return scene->connection->state;
}

static void expect_408_and_then_the_end(struct scene *scene)
{
    char reply[] = "HTTP/1.1 ???";

    assert_int_equal(recv(scene->client, reply, strlen(reply), MSG_WAITALL), strlen(reply));
    assert_string_equal(reply, "HTTP/1.1 408");
    while (progress_undelivered_bytes(connection_fd(scene->connection)))
        usleep(1000); /* The client's kernel may delay its acknowledgement. */
    assert_int_equal(pass(scene, TIMEOUTS_LINGER_NS), CONNECTION_LINGERING);
    assert_int_equal(pass(scene, MS(1)), CONNECTION_CLOSED);
}

static void an_idle_connection_is_closed_even_if_it_sends_blank_lines(void **state)
{
    assert_int_equal(pass(*state, LISTENER_KEEP_ALIVE_NS / 2), CONNECTION_IDLE);
    say(*state, "\r\n");
    assert_int_equal(pass(*state, LISTENER_KEEP_ALIVE_NS / 2 + MS(1)), CONNECTION_CLOSED);
}

static void a_head_that_trickles_in_gets_no_more_time(void **state)
{
    say(*state, HEAD);
    assert_int_equal(pass(*state, TIMEOUTS_HEAD_NS / 2), CONNECTION_READING);
    say(*state, "A: b\r\n");
    assert_int_equal(pass(*state, TIMEOUTS_HEAD_NS / 2 + MS(1)), CONNECTION_LINGERING);
    expect_408_and_then_the_end(*state);
}

static void a_body_may_take_any_time_as_long_as_it_moves(void **state)
{
    say(*state, HEAD "Content-Length: 9\r\n\r\n");
    for (int i = 0; i < 3; i++) {
        say(*state, "x");
        assert_int_equal(pass(*state, TIMEOUTS_STALL_NS / 2), CONNECTION_READING);
    }
    assert_int_equal(pass(*state, TIMEOUTS_STALL_NS / 2 + MS(1)), CONNECTION_LINGERING);
    expect_408_and_then_the_end(*state);
}

static void a_handler_may_take_any_time(void **state)
{
    say(*state, HEAD "\r\n");
    assert_int_equal(pass(*state, SECONDS(86400)), CONNECTION_HANDLING);
}

static void a_crowded_port_closes_an_idle_connection_sooner(void **state)
{
    struct scene *scene = *state;

    assert_int_equal(pass(scene, TIMEOUTS_CROWDED_NS + MS(1)), CONNECTION_IDLE);
    scene->is_crowded = true;
    assert_int_equal(pass(scene, 0), CONNECTION_CLOSED);
}

static void a_crowded_port_refuses_a_slow_head_sooner(void **state)
{
    ((struct scene *)*state)->is_crowded = true;
    say(*state, HEAD);
    assert_int_equal(pass(*state, TIMEOUTS_CROWDED_NS), CONNECTION_READING);
    assert_int_equal(pass(*state, MS(1)), CONNECTION_LINGERING);
    expect_408_and_then_the_end(*state);
}

static void a_crowded_port_keeps_a_slow_body_but_not_a_trickle(void **state)
{
    char piece[10 * 2 * TIMEOUTS_CROWDED_BYTES_PER_S] = {0};

    ((struct scene *)*state)->is_crowded = true;
    say(*state, HEAD "Content-Length: 60000\r\n\r\n");
    say(*state, memset(piece, 'x', sizeof piece - 1));
    assert_int_equal(pass(*state, SECONDS(10)), CONNECTION_READING);
    say(*state, "x");
    assert_int_equal(pass(*state, SECONDS(20)), CONNECTION_LINGERING);
}

static void a_refused_client_may_go_on_sending_for_a_while(void **state)
{
    uint64_t lingered_ns = 0;

    say(*state, HEAD "Content-Length: 999999999\r\n\r\n");
    assert_int_equal(pass(*state, 0), CONNECTION_LINGERING);
    do {
        say(*state, "x");
        lingered_ns += TIMEOUTS_LINGER_NS;
    } while (pass(*state, TIMEOUTS_LINGER_NS) == CONNECTION_LINGERING);
    assert_in_range(lingered_ns, TIMEOUTS_LINGER_MAX_NS / 2, 2 * TIMEOUTS_LINGER_MAX_NS);
}

/* Sends a stream until some of it has to wait. */
static void back_up(struct scene *scene)
{
    static const char piece[1 << 20];
    struct reply_head head = {200, BYTES(""), BYTES("")};

    if (scene->connection->state == CONNECTION_IDLE) {
        say(scene, HEAD "\r\n");
        assert_null(connection_start_reply(scene->connection, &head, REPLY_STREAMED));
    }
    while (!buffer_size(&scene->connection->writing)) {
        assert_null(connection_send(scene->connection, BYTES_OF(piece), false));
        listener_flush(&scene->listener);
    }
}

static void take(struct scene *scene, size_t size)
{
    char piece[1 << 10];

    for (size_t taken = 0; taken < size; taken += sizeof piece) {
        uv_run(&scene->loop, UV_RUN_NOWAIT);
        back_up(scene);
        assert_int_equal(recv(scene->client, piece, sizeof piece, MSG_WAITALL), sizeof piece);
    }
}

/* The kernel may still be moving what it holds, which counts as progress and adds to this. */
static unsigned count_seconds_until_dropped(struct scene *scene)
{
    unsigned seconds = 1;

    while (pass(scene, SECONDS(1)) == CONNECTION_HANDLING)
        assert_true(++seconds < 100000);
    assert_true(scene->was_told_gone);
    return seconds;
}

static void a_client_that_reads_nothing_is_dropped(void **state)
{
    back_up(*state);
    assert_true(SECONDS(count_seconds_until_dropped(*state)) >= TIMEOUTS_STALL_NS);
}

static void a_reader_gets_the_time_to_empty_its_buffers(void **state)
{
    take(*state, KIB(400));
    assert_true(SECONDS(count_seconds_until_dropped(*state)) >=
                TIMEOUTS_STALL_NS + SECONDS(KIB(390) / PROGRESS_SLOW_BYTES_PER_S));
}

static void a_reader_on_this_machine_is_seen_through_its_buffers(void **state)
{
    struct scene *scene = *state;

    back_up(scene);
    for (int i = 0; i < 3 && !scene->connection->progress.knows_unread; i++)
        pass(scene, SECONDS(15));
    if (!scene->connection->progress.knows_unread)
        skip();                    /* This kernel has no sock_diag. */
    for (int i = 0; i < 20; i++) { /* Far too little to open its window. */
        take(scene, KIB(1));
        assert_int_equal(pass(scene, SECONDS(20)), CONNECTION_HANDLING);
    }
}

static void a_reply_is_not_held_beyond_its_limit(void **state)
{
    struct scene *scene = *state;
    struct reply_head head = {200, BYTES(""), BYTES("")};
    struct bytes huge = {"", CONNECTION_UNSENT_BYTES_MAX}; /* It is refused unread. */

    say(scene, HEAD "\r\n");
    assert_null(connection_start_reply(scene->connection, &head, REPLY_STREAMED));
    assert_non_null(strstr(connection_send(scene->connection, huge, false), "more than 2 GiB"));
}

#define SCENE_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCENE_TEST(an_idle_connection_is_closed_even_if_it_sends_blank_lines),
        SCENE_TEST(a_head_that_trickles_in_gets_no_more_time),
        SCENE_TEST(a_body_may_take_any_time_as_long_as_it_moves),
        SCENE_TEST(a_handler_may_take_any_time),
        SCENE_TEST(a_crowded_port_closes_an_idle_connection_sooner),
        SCENE_TEST(a_crowded_port_refuses_a_slow_head_sooner),
        SCENE_TEST(a_crowded_port_keeps_a_slow_body_but_not_a_trickle),
        SCENE_TEST(a_refused_client_may_go_on_sending_for_a_while),
        SCENE_TEST(a_client_that_reads_nothing_is_dropped),
        SCENE_TEST(a_reader_gets_the_time_to_empty_its_buffers),
        SCENE_TEST(a_reader_on_this_machine_is_seen_through_its_buffers),
        SCENE_TEST(a_reply_is_not_held_beyond_its_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
