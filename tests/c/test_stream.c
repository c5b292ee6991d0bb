/* The ingress and the core, behind a fake carrier that accepts any method, as HTTP/2 does, and has
 * several streams open at once. */
#include "http/stream.h"

#include "base/alloc.h"
#include "check.h"
#include "core/request.h"
#include "ingress/ingress.h"

#include <stdlib.h>

/* A deployment with one slot and no replica, so that its requests stay in the queue. */
struct fixture {
    uv_loop_t loop;
    struct deployments deployments;
    struct spec_app app;
    struct spec_deployment spec;
    struct plan_deployment planned;
    struct deployment deployment;
    struct ingress ingress;
};

struct fake_stream {
    struct stream stream;
    struct http_request request;
    char reply[64];
};

static const char *charge(struct stream *stream, struct account *account)
{
    (void)stream, (void)account;
    return NULL;
}

static const char *start_reply(struct stream *stream, const struct reply_head *head, uint64_t size)
{
    (void)size;
    stream->status = head->status;
    return NULL;
}

static const char *send_body(struct stream *stream, struct bytes body, bool is_last)
{
    struct fake_stream *fake = (struct fake_stream *)stream;

    assert_true(is_last);
    snprintf(fake->reply, sizeof fake->reply, "%.*s", BYTES_ARGS(body));
    return NULL;
}

static uint64_t delayed_ns(const struct stream *stream)
{
    (void)stream;
    return 0;
}

static void open_stream(struct fixture *fixture, struct fake_stream *fake)
{
    static const struct stream_carrier carrier = {
        .charge = charge, .start_reply = start_reply, .send = send_body, .delayed_ns = delayed_ns};

    fake->request.target = fake->request.path = BYTES("/app/Model/__call__");
    fake->request.body = fake->request.body_bytes ? fake->request.body : BYTES("");
    fake->request.body_fd = -1;
    fake->stream = (struct stream){&carrier, &fixture->ingress, &fake->request};
    ingress_handler.on_request(&fake->stream);
}

static int set_up(void **state)
{
    struct fixture *fixture = *state = alloc_zeroed(1, sizeof *fixture);

    uv_loop_init(&fixture->loop);
    fixture->deployments.loop = &fixture->loop;
    list_init(&fixture->deployments.dirty);
    tick_init(&fixture->deployments.tick, &fixture->loop);
    fixture->spec = (struct spec_deployment){
        .lanes = {{.slots = 1}},
        .lane_count = 1,
        .scaling.max_replicas = 1,
        .grouping = {.size = 1, .scaling.max_replicas = 1},
        .waiting_max = QUEUE_UNLIMITED,
        .unfinished_max = QUEUE_UNLIMITED,
        .timeout_ns = NEVER,
        .overload_reply = {429, HTTP_TEXT, "{queued} of {max_queued} {other}"},
    };
    fixture->deployment = (struct deployment){.deployments = &fixture->deployments,
                                              .app = &fixture->app,
                                              .spec = &fixture->spec,
                                              .planned = &fixture->planned};
    list_init(&fixture->deployment.dirty);
    assert_int_equal(dispatch_init(&fixture->deployment), 0);
    return router_add(&fixture->ingress.apps, "", &fixture->deployment);
}

static int tear_down(void **state)
{
    struct fixture *fixture = *state;

    assert_null(queue_oldest(&fixture->deployment.dispatch.queue));
    router_fini(&fixture->ingress.apps);
    dispatch_fini(&fixture->deployment);
    uv_close((uv_handle_t *)&fixture->deployment.dispatch.timer, NULL);
    uv_close((uv_handle_t *)&fixture->deployment.dispatch.collector, NULL);
    uv_close((uv_handle_t *)&fixture->deployments.tick.timer, NULL);
    table_fini(&fixture->deployments.requests);
    uv_run(&fixture->loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&fixture->loop), 0);
    free(fixture);
    return 0;
}

/* Checks what a replica would be sent for the stream, and then has its client leave. */
static void expect_kind_and_leave(struct fake_stream *fake, enum wire_kind kind)
{
    struct bytes head = request_encode_head(fake->stream.context), method = BYTES("");
    struct wire_request fixed = {0};

    assert_true(bytes_take(&head, &fixed, sizeof fixed) && bytes_take_sized(&head, &method));
    assert_int_equal(fixed.kind, kind);
    ASSERT_BYTES(method, fake->request.method);
    fake->stream.events->on_gone(&fake->stream);
}

static void no_method_header_or_body_makes_a_request_a_call(void **state)
{
    const char *const methods[] = {"CALL", "WEBSOCKET", "POST", "call", "\2", ""};
    const char *const names[] = {"kind", ":kind", "lane", "parent", "affinity"};
    struct wire_request forged = {.kind = WIRE_KIND_CALL};
    struct fake_stream fakes[COUNT_OF(methods)] = {0};
    struct buffer headers = {0};

    for (size_t i = 0; i < COUNT_OF(names); i++) {
        buffer_add_sized(&headers, bytes_from(names[i]));
        buffer_add_sized(&headers, BYTES("call"));
    }
    for (size_t i = 0; i < COUNT_OF(fakes); i++) {
        fakes[i].request = (struct http_request){.method = bytes_from(methods[i]),
                                                 .headers = buffer_bytes(&headers),
                                                 .body = BYTES_OF(forged),
                                                 .body_bytes = sizeof forged};
        open_stream(*state, &fakes[i]);
    }
    for (size_t i = 0; i < COUNT_OF(fakes); i++)
        expect_kind_and_leave(&fakes[i], WIRE_KIND_HTTP);
    buffer_fini(&headers);
}

static void a_websocket_keeps_its_method(void **state)
{
    struct fake_stream fake = {.request = {.method = BYTES("GET"), .wants_websocket = true}};

    open_stream(*state, &fake);
    expect_kind_and_leave(&fake, WIRE_KIND_WEBSOCKET);
}

static void an_overload_reports_the_length_of_the_queue_and_not_its_limit(void **state)
{
    struct fixture *fixture = *state;
    struct fake_stream fakes[4] = {0}, refused = {0};

    for (size_t i = 0; i < COUNT_OF(fakes); i++)
        open_stream(fixture, &fakes[i]);
    fixture->spec.waiting_max = fixture->deployment.dispatch.queue.waiting_max = 1; /* An update. */
    open_stream(fixture, &refused);
    assert_int_equal(refused.stream.status, 429);
    assert_string_equal(refused.reply, "3 of 1 {other}"); /* The fourth has the slot. */
    for (size_t i = 0; i < COUNT_OF(fakes); i++)
        fakes[i].stream.events->on_gone(&fakes[i].stream);
}

static void a_claim_by_no_known_consumer_is_queued_again_in_the_next_turn(void **state)
{
    struct fixture *fixture = *state;
    struct ring *ring = &fixture->deployment.dispatch.ring;
    struct fake_stream fake = {0};

    open_stream(fixture, &fake);
    const struct request *request = fake.stream.context;
    ring->memory->lanes[0].words[request->ticket % RING_ENTRIES] = ring_word(request->ticket, 0);
    assert_int_equal(request->job.state, JOB_OFFERED);

    uv_timer_stop(&fixture->deployments.tick.timer); /* The fixture has too little for a tick. */
    uv_run(&fixture->loop, UV_RUN_NOWAIT);
    assert_int_equal(request->job.state, JOB_WAITING);
    fake.stream.events->on_gone(&fake.stream);
}

#define FIXTURE_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(no_method_header_or_body_makes_a_request_a_call),
        FIXTURE_TEST(a_websocket_keeps_its_method),
        FIXTURE_TEST(an_overload_reports_the_length_of_the_queue_and_not_its_limit),
        FIXTURE_TEST(a_claim_by_no_known_consumer_is_queued_again_in_the_next_turn),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
