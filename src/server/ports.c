#include "server/ports.h"

#include "base/alloc.h"
#include "base/log.h"
#include "ingress/calls.h"

#include <sys/stat.h>

enum { ADMIN_PORT_DEFAULT = 8265 };

/* Logs a libuv error with its remedy, and returns whether there was none. `flags` is the prefix of
 * the flags that set this port. */
static bool succeeds(int error, const char *host, unsigned port, const char *flags)
{
    if (error == UV_EADDRINUSE)
        log_error("port %u on %s is in use. Stop what is using it, or choose another with %sport",
                  port, host, flags);
    else if (error == UV_EACCES)
        log_error("port %u needs privileges. Choose one above 1023 with %sport", port, flags);
    else if (error)
        log_error("cannot listen on %s: %s. Give an address of this machine with %shost", host,
                  uv_strerror(error), flags);
    return !error;
}

void ports_open_unix(struct server *server)
{
    const char *path = server->control_path;
    int error = calls_open(&server->ingress.calls, path);

    if (error)
        log_warning("calls between deployments will fail without their socket: %s",
                    uv_strerror(error));
    if (!strchr(path, '/')) /* There is no folder for sockets, which has been logged. */
        return;
    error = listener_bind_path(&server->admin.control, path);
    if (!error) {
        processes_unlink_on_exit(&server->deployments.processes, path);
        error = chmod(path, 0600) ? -errno : listener_open(&server->admin.control);
    }
    if (error)
        log_warning("commands will not find this server: %s: %s", path, uv_strerror(error));
}

/* Returns false for a wildcard or a host name, since either may cover any address. */
static bool is_one_address(const char *host)
{
    struct in6_addr address = {0};

    return (!uv_inet_pton(AF_INET, host, &address) || !uv_inet_pton(AF_INET6, host, &address)) &&
           !IN6_IS_ADDR_UNSPECIFIED(&address);
}

static bool may_overlap(const char *host, const char *other)
{
    return !strcmp(host, other) || !is_one_address(host) || !is_one_address(other);
}

static bool open_admin(struct server *server)
{
    const struct spec *spec = &server->deployments.spec;
    const char *host = spec->admin_host;
    uint16_t port = (uint16_t)setting_or(spec->admin_port, ADMIN_PORT_DEFAULT);

    /* The public and agent ports do not listen yet, so the kernel would not report a clash. */
    bool is_ours = port && may_overlap(host, spec->host) &&
                   (port == server->ingress.listener.port || port == spec->agent_port);
    int error = is_ours ? UV_EADDRINUSE : listener_bind(&server->admin.port, host, port);
    /* A second server, or Ray's dashboard, is no reason not to start. */
    if (error == UV_EADDRINUSE && spec->admin_port < 0) {
        error = listener_bind(&server->admin.port, host, 0);
        log_info("port %u is in use, so the admin port is %u", port, server->admin.port.port);
    }
    return succeeds(error ? error : listener_open(&server->admin.port), host, port, "--admin-");
}

static bool open_agent(struct server *server)
{
    const char *host = server->deployments.spec.host;
    uint16_t port = server->deployments.spec.agent_port;

    /* The public port does not listen yet, so the kernel would not report a clash. */
    if (port == server->ingress.listener.port)
        return succeeds(UV_EADDRINUSE, host, port, "--agent-");
    return !port || succeeds(agent_open(&server->agent, host, port), host, port, "--agent-");
}

bool ports_bind(struct server *server)
{
    const struct spec *spec = &server->deployments.spec;
    struct listener *listener = &server->ingress.listener;

    if (!ingress_configure(&server->ingress, spec) ||
        !succeeds(listener_bind(listener, spec->host, spec->port), spec->host, spec->port, "--"))
        return false;
    server->rollout.url = alloc_format(strchr(spec->host, ':') ? "http://[%s]:%u" : "http://%s:%u",
                                       spec->host, listener->port);
    return open_admin(server) && open_agent(server);
}

bool ports_open_public(struct server *server)
{
    struct listener *listener = &server->ingress.listener;

    return listener->is_open ||
           succeeds(listener_open(listener), server->deployments.spec.host, listener->port, "--");
}
