/* An HAProxy config that puts one queue for each app in front of several nodes. It needs HAProxy
 * 2.6 or later. Whatever names, prefixes and paths it is given stay data in the config. */
#pragma once

#include "base/bytes.h"
#include "spec/spec.h"

#include <stdio.h>

enum { HAPROXY_NODES_MAX = 1024 };

/* A host is a name, an IPv4 address, or an IPv6 address in brackets, and has been checked. */
struct haproxy_address {
    struct bytes host; /* Empty if there is no address. */
    uint16_t port, agent_port;
};

struct haproxy_fleet {
    struct haproxy_address listen, metrics;
    const char *certificate; /* Or NULL. */

    struct haproxy_address nodes[HAPROXY_NODES_MAX];
    size_t node_count;

    struct haproxy_address dns, resolver; /* The name has an address for each further node. */
    unsigned dns_nodes_max;
};

void haproxy_write(FILE *out, const struct haproxy_fleet *fleet, const struct spec *spec);
