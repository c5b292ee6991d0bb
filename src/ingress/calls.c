#include "ingress/calls.h"

#include "base/alloc.h"
#include "base/url.h"
#include "core/apps.h"
#include "core/replica.h"
#include "core/request.h"

#include <stdlib.h>

#define BODY_BYTES_MAX GIB(4)

/* A caller may work on what it has for long, and one that dies closes its socket. */
#define STALL_NS SECONDS(3600)

/* Consumes "/name", and returns the name, which may lie in `scratch`. */
static struct bytes take_name(struct bytes *target, struct buffer *scratch)
{
    struct bytes name = bytes_before(bytes_after(*target, 1), '/');

    *target = bytes_after(*target, 1 + name.size);
    return url_decode(name, scratch);
}

static struct deployment *find_caller(struct deployments *deployments, pid_t pid)
{
    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        LIST_EACH (replica, &deployment->replicas, struct replica, link)
            if (replica->process && replica->process->pid == pid)
                return deployment;
    return NULL;
}

/* Returns NULL for a call from a script. */
static struct plan_call *note_begun(struct deployment *callee, struct deployment *caller)
{
    struct plan_call *found = NULL;

    if (!caller)
        return NULL;
    LIST_EACH (call, &caller->planned->callees, struct plan_call, of_caller)
        if (call->callee == callee->planned)
            found = call;
    if (!found) {
        found = plan_add_call(caller->planned, callee->planned, false);
        deployments_replan(callee->deployments);
    }
    found->unanswered++;
    return found;
}

void calls_note_ended(struct deployment *callee, const struct plan_call *call)
{
    LIST_EACH (known, &callee->planned->callers, struct plan_call, of_callee)
        if (known == call && known->unanswered)
            known->unanswered--;
}

static void answer_not_found(struct connection *connection, struct bytes app, struct bytes name)
{
    bool has_app = apps_find_callee(connection->group->owner, app, BYTES(""), NULL);
    char *text = has_app ? alloc_format("The app '%.*s' has no deployment '%.*s'.", BYTES_ARGS(app),
                                        BYTES_ARGS(name))
                         : alloc_format("There is no app '%.*s'.", BYTES_ARGS(app));

    connection_answer(connection, 404, HTTP_TEXT, BYTES(""), bytes_from(text));
    free(text);
}

static struct bytes lane_path(const struct http_request *http, struct buffer *scratch)
{
    struct bytes value;
    return parser_find_header(http, BYTES("lane"), &value) ? url_decode(value, scratch)
                                                           : BYTES("/");
}

static void on_request(struct connection *connection)
{
    static struct buffer scratch[2];
    struct http_request *http = &connection->parser.request;
    struct bytes target = http->target;
    struct bytes app = take_name(&target, &scratch[0]);
    struct bytes name = take_name(&target, &scratch[1]);
    struct deployment *caller = find_caller(connection->group->owner, connection->client.pid);
    struct deployment *callee = apps_find_callee(connection->group->owner, app, name, caller);

    if (!callee) {
        answer_not_found(connection, app, name);
    } else if (bytes_equal(http->method, BYTES("GET"))) {
        connection_answer(connection, 200, HTTP_TEXT, BYTES(""), bytes_from(callee->spec->name));
    } else {
        struct plan_call *call = note_begun(callee, caller);
        http->method = BYTES(CALLS_METHOD);
        request_begin(callee, connection, lane_path(http, &scratch[0]));

        struct request *request = connection->context;
        if (request)
            request->call = call;
        else /* It was refused. */
            calls_note_ended(callee, call);
    }
}

int calls_open(struct listener *listener, struct deployments *deployments, const char *server_name)
{
    static const struct http_handler handler = {
        .on_request = on_request, .on_gone = request_on_gone, .on_flushed = request_on_flushed};
    const char *slash = strrchr(server_name, '/');
    char *address = alloc_format("hotdesk-calls/%s", slash ? slash + 1 : server_name);

    listener_init(listener, deployments->loop, &handler, deployments);
    listener->connections.keep_alive_ns = NEVER;
    listener->connections.stall_ns = STALL_NS;
    listener->connections.bodies.body_bytes_max = BODY_BYTES_MAX;
    int error = listener_bind_abstract(listener, address);
    free(address);
    return error ? error : listener_open(listener);
}
