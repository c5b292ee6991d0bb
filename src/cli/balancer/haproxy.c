#include "cli/balancer/haproxy.h"

#include "admin/agent.h"
#include "base/alloc.h"
#include "policy/advice/advertised_capacity.h"

#include <assert.h>
#include <ctype.h>
#include <stdlib.h>

static const char preamble[] =
    "# Made by `hotdesk balancer`, for HAProxy 2.6 or later. Make it again when the apps change.\n"
    "\n"
    "global\n"
    "    log stdout format raw daemon notice\n"
    "    # Room for the largest headers that a node accepts.\n"
    "    tune.bufsize 73728\n"
    "    tune.http.maxhdr 272\n"
    "    fd-hard-limit 65536\n"
    "\n"
    "defaults\n"
    "    mode http\n"
    "    log global\n"
    "    # Dequeue a client that disconnects, and buffer a slow upload before it is queued.\n"
    "    option abortonclose\n"
    "    option http-buffer-request\n"
    "    # One connection for each request, so that a refused request is safe to retry.\n"
    "    option http-server-close\n"
    "    option redispatch 1\n"
    "    retries 3\n"
    "    retry-on conn-failure empty-response\n"
    "    timeout connect 2s\n"
    "    timeout check 2s\n"
    "    timeout http-request 60s\n"
    "    timeout http-keep-alive 90s\n"
    "    timeout client 60s\n"
    "    # Nodes time their own requests. TCP keep-alives detect a dead peer.\n"
    "    timeout server 24d\n"
    "    timeout tunnel 24d\n"
    "    timeout client-fin 30s\n"
    "    option clitcpka\n"
    "    clitcpka-idle 60s\n"
    "    option srvtcpka\n"
    "    srvtcpka-idle 5s\n"
    "    srvtcpka-intvl 2s\n"
    "    srvtcpka-cnt 5\n"
    "    balance leastconn\n"
    "    option httpchk GET /-/healthz\n";

static bool is_plain(char c, const char *others)
{
    return (isascii(c) && isalnum(c)) || (c && strchr(others, c));
}

/* Writes `text` escaped, so that HAProxy sees no space, quote, comment or variable in it. */
static void put_text(FILE *out, const char *text)
{
    for (; *text; text++)
        fprintf(out, is_plain(*text, "/._-") ? "%c" : "\\x%02x", (unsigned char)*text);
}

/* HAProxy allows no escapes in a section's name, so odd bytes are written as :XX. */
static void put_backend_name(FILE *out, const struct spec_app *app)
{
    fputs("app.", out);
    for (const char *c = app->name; *c; c++)
        fprintf(out, is_plain(*c, "._-") ? "%c" : ":%02x", (unsigned char)*c);
}

#define ADDRESS_ARGS(address) BYTES_ARGS((address).host), (address).port /* For "%.*s:%u". */

static void write_resolvers(FILE *out, struct haproxy_address resolver)
{
    fputs("\nresolvers dns\n", out);
    if (resolver.host.size)
        fprintf(out, "    nameserver given %.*s:%u\n", ADDRESS_ARGS(resolver));
    else
        fputs("    parse-resolv-conf\n", out);
    fputs("    accepted_payload_size 8192\n"
          "    timeout resolve 1s\n"
          "    hold valid 1s\n",
          out);
}

/* ---- Routing ---- */

static int by_longer_prefix(const void *a, const void *b)
{
    const char *first = (*(const struct spec_app *const *)a)->route_prefix;
    const char *second = (*(const struct spec_app *const *)b)->route_prefix;

    if (strlen(first) == strlen(second))
        return strcmp(first, second);
    return strlen(first) > strlen(second) ? -1 : 1;
}

static void put_match(FILE *out, const char *how, const char *prefix, const char *rest)
{
    fprintf(out, "{ path,url_dec -m %s ", how);
    put_text(out, prefix);
    put_text(out, rest);
    fputs(" }", out);
}

static void write_route(FILE *out, const struct spec_app *app)
{
    for (size_t i = 0; i < app->probe_count; i++) {
        fputs("    use_backend nodes if METH_GET ", out);
        put_match(out, "str", app->route_prefix, app->probes[i].path);
        fputc('\n', out);
    }
    fputs("    use_backend ", out);
    put_backend_name(out, app);
    if (*app->route_prefix) {
        fputs(" if ", out);
        put_match(out, "str", app->route_prefix, "");
        fputs(" || ", out);
        put_match(out, "beg", app->route_prefix, "/");
    }
    fputc('\n', out);
}

static void write_frontend(FILE *out, const struct haproxy_fleet *fleet,
                           const struct spec_app **apps, size_t app_count)
{
    fprintf(out, "\nfrontend hotdesk\n    bind %.*s:%u", ADDRESS_ARGS(fleet->listen));
    if (fleet->certificate) {
        fputs(" ssl crt ", out);
        put_text(out, fleet->certificate);
        fputs(" ssl-min-ver TLSv1.2 alpn h2,http/1.1", out);
    }
    fprintf(out,
            "\n    option forwardfor\n"
            "    http-request set-header X-Forwarded-Proto %s\n"
            "    # Probes wait in no queue. Other paths go to the longest prefix.\n"
            "    use_backend nodes if { path /-/healthz /-/routes }\n",
            fleet->certificate ? "https" : "http");
    for (size_t i = 0; i < app_count; i++)
        write_route(out, apps[i]);
    fputs("    default_backend nodes\n", out);
}

/* ---- Backends ---- */

/* Writes a backend's server lines. One failed connection marks a node down, because a dead node
 * has no connections, and so would look the least busy. */
static void write_servers(FILE *out, const struct haproxy_fleet *fleet, const char *name,
                          uint32_t first_limit)
{
    fprintf(out,
            "    default-server weight 100 maxconn %u check inter 1s downinter %dms rise 1 fall 2\n"
            "    default-server observe layer4 error-limit 1 on-error mark-down\n"
            "    default-server agent-inter %dms agent-send ",
            first_limit, AGENT_CHECK_MS, AGENT_CHECK_MS);
    put_text(out, name);
    fputs("\\n\n", out);

    for (size_t i = 0; i < fleet->node_count; i++)
        fprintf(out, "    server node%zu %.*s:%u agent-check agent-port %u\n", i + 1,
                ADDRESS_ARGS(fleet->nodes[i]), fleet->nodes[i].agent_port);
    if (fleet->dns.host.size)
        fprintf(out,
                "    server-template dns %u %.*s:%u agent-check agent-port %u resolvers dns "
                "init-addr none\n",
                fleet->dns_nodes_max, ADDRESS_ARGS(fleet->dns), fleet->dns.agent_port);
}

/* Returns whether a node may have no awake replica of the app: it scales to zero, or can park. */
static bool may_sleep(const struct spec *spec, const struct spec_app *app)
{
    for (size_t i = 0; i < app->deployment_count; i++) {
        const struct spec_deployment *deployment = &app->deployments[i];
        bool has_gpu = deployment->template.gpus > 0 ||
                       (deployment->template.gpus < 0 && deployment->takes_any_gpu);
        if (!deployment->scaling.min_replicas ||
            (has_gpu && !deployment->is_pinned && spec->app_count > 1))
            return true;
    }
    return false;
}

/* Writes `rule` for each server, with its name in place of @, and its position in place of #. */
static void write_for_each_server(FILE *out, const struct haproxy_fleet *fleet, const char *rule)
{
    size_t count = fleet->node_count + (fleet->dns.host.size ? fleet->dns_nodes_max : 0);

    for (size_t i = 0; i < count; i++) {
        fputs("    ", out);
        for (const char *c = rule; *c; c++) {
            if (*c == '#')
                fprintf(out, "%zu", i);
            else if (*c != '@')
                fputc(*c, out);
            else if (i < fleet->node_count)
                fprintf(out, "node%zu", i + 1);
            else
                fprintf(out, "dns%zu", i - fleet->node_count + 1);
        }
        fputc('\n', out);
    }
}

/* Writes rules that prefer nodes on which the app is awake. HAProxy's own would let a trickle of
 * requests wake it everywhere: leastconn takes an idle node first whatever its weight, and
 * roundrobin and random give every node a share. */
static void write_affinity(FILE *out, const struct haproxy_fleet *fleet)
{
    static_assert(ADVERTISED_ASLEEP == 1 && ADVERTISED_FREE == 100, "the rules have these weights");
    static const char *const rules[] = {
        "http-request set-var(txn.asleep) bool(1) if { srv_is_up(@) } { srv_uweight(@) eq 1 }",
        "acl @.room srv_conn_free(@) gt 0",
        "use-server @ if asleep @.room { srv_uweight(@) eq 100 }",
        "use-server @ if asleep @.room { srv_uweight(@) gt 1 }",
        "use-server @ if asleep @.room { srv_uweight(@) eq 1 } { be_id,mod(txn.nodes) eq # }",
    };

    fputs("    # While the app sleeps on any node, prefer one with a free replica; then one where "
          "it\n"
          "    # is awake; then one that depends on the app, so that not all wake on the same.\n"
          "    acl asleep var(txn.asleep) -m found\n",
          out);
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        write_for_each_server(out, fleet, rules[i]);
}

static void write_app(FILE *out, const struct haproxy_fleet *fleet, const struct spec *spec,
                      const struct spec_app *app)
{
    const struct spec_deployment *ingress = app->deployments;
    uint64_t wait_ns = units_min(ingress->timeout_ns, SECONDS(3600));

    fputs("\nbackend ", out);
    put_backend_name(out, app);
    fprintf(out, "\n    timeout queue %lums\n", units_max(wait_ns / MS(1), 1));
    fputs("    http-request set-var(txn.nodes) nbsrv\n", out);
    if (ingress->waiting_max != QUEUE_UNLIMITED)
        fprintf(out,
                "    http-request return status 503 content-type text/plain string "
                "\"The queue is full.\" if { nbsrv gt 0 } { queue,div(txn.nodes) ge %lu }\n",
                units_max(ingress->waiting_max, 1));
    if (!ingress->repeatable)
        fputs("    http-request disable-l7-retry unless METH_GET\n", out);
    if (may_sleep(spec, app))
        write_affinity(out, fleet);
    write_servers(out, fleet, app->name, (uint32_t)units_max(spec_first_replicas(ingress), 1));
}

void haproxy_write(FILE *out, const struct haproxy_fleet *fleet, const struct spec *spec)
{
    const struct spec_app **apps = alloc_zeroed(spec->app_count + 1, sizeof(void *));
    size_t count = 0;

    for (size_t i = 0; i < spec->app_count; i++)
        if (spec->apps[i].route_prefix)
            apps[count++] = &spec->apps[i];
    qsort((void *)apps, count, sizeof(void *), by_longer_prefix);

    fputs(preamble, out);
    if (fleet->dns.host.size)
        write_resolvers(out, fleet->resolver);
    if (fleet->metrics.host.size)
        fprintf(out,
                "\nfrontend metrics\n    bind %.*s:%u\n"
                "    monitor-uri /healthz\n"
                "    http-request use-service prometheus-exporter if { path /metrics }\n",
                ADDRESS_ARGS(fleet->metrics));
    write_frontend(out, fleet, apps, count);
    for (size_t i = 0; i < count; i++)
        write_app(out, fleet, spec, apps[i]);
    fputs("\nbackend nodes\n"
          "    http-request disable-l7-retry unless METH_GET\n",
          out);
    write_servers(out, fleet, "", 0);
    free((void *)apps);
}
