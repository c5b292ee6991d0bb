#include "server/admin.h"

#include "server/replica.h"
#include "server/server.h"

#include <stdlib.h>
#include <unistd.h>

static json_t *describe_replica(const struct replica *replica)
{
    pid_t pid = replica->process ? replica->process->pid : 0;
    uint32_t running = ring_sign(&replica->deployment->dispatch.ring, replica->place)->running;

    return json_pack("{sI so? ss sI sI}", "number", (json_int_t)replica->number, "pid",
                     pid ? json_integer(pid) : NULL, "state", replica_state_name(replica->state),
                     "running", (json_int_t)running, "requests", (json_int_t)replica->answered);
}

static json_t *describe_deployment(struct deployment *deployment)
{
    const struct queue *queue = &deployment->dispatch.queue;
    json_t *replicas = json_array();

    dispatch_collect(deployment);
    LIST_EACH (replica, &deployment->replicas, struct replica, link)
        json_array_append_new(replicas, describe_replica(replica));
    return json_pack("{ss sI sI sI sI sI ss? so}", "name", deployment->spec->name, "waiting",
                     (json_int_t)queue->waiting, "running", (json_int_t)queue->running, "requests",
                     (json_int_t)deployment->requests, "errors", (json_int_t)deployment->errors,
                     "failed_starts", (json_int_t)deployment->failed_starts, "not_forked_because",
                     deployment->template->obstacle, "replicas", replicas);
}

static json_t *describe_server(struct server *server)
{
    json_t *apps = json_array(), *deployments = NULL;

    LIST_EACH (deployment, &server->deployments.all, struct deployment, link) {
        const struct spec_app *app = deployment->app;
        if (deployment->spec == app->deployments) {
            deployments = json_array();
            json_array_append_new(apps, json_pack("{ss ss? so}", "name", app->name, "route_prefix",
                                                  spec_route(app), "deployments", deployments));
        }
        json_array_append_new(deployments, describe_deployment(deployment));
    }
    return json_pack("{ss si ss ss? so? so}", "state", server_state_name(server->state), "pid",
                     getpid(), "target", server->settings->target, "url", server->url, "port",
                     server->url ? json_integer(server->front.listener.port) : NULL, "apps", apps);
}

static void on_request(struct connection *connection)
{
    const struct http_request *request = &connection->parser.request;

    if (!bytes_equal(request->path, BYTES("/status"))) {
        connection_answer(connection, 404, HTTP_TEXT, BYTES(""),
                          BYTES("This is hotdesk's admin port, which has /status."));
    } else if (!bytes_equal(request->method, BYTES("GET")) &&
               !bytes_equal(request->method, BYTES("HEAD"))) {
        connection_answer(connection, 405, HTTP_TEXT, BYTES("allow: GET, HEAD\r\n"),
                          BYTES("The admin port is read-only."));
    } else {
        json_t *status = describe_server(connection->group->owner);
        char *text = json_dumps(status, JSON_COMPACT);
        connection_answer(connection, 200, HTTP_JSON, BYTES(""), bytes_from(text ? text : "null"));
        free(text);
        json_decref(status);
    }
}

const struct http_handler admin_handler = {.on_request = on_request};
