/* Writes an HAProxy config that puts one queue for each app in front of several nodes. It needs
 * HAProxy 2.6 or later. Names, prefixes and paths are escaped, so they cannot inject directives. */
#pragma once

#include "base/bytes.h"
#include "spec/spec.h"

#include <stdio.h>

enum { HAPROXY_NODES_MAX = 1024 };

/* A validated address. Its host is a name, an IPv4 address, or an IPv6 address in brackets. */
struct haproxy_address {
    struct bytes host; /* Empty if there is no address. */
    uint16_t port, agent_port;
};

struct haproxy_fleet {
    struct haproxy_address listen, metrics;
    const char *certificate; /* The path of a PEM file, or NULL for no TLS. */

    struct haproxy_address nodes[HAPROXY_NODES_MAX];
    size_t node_count;

    struct haproxy_address dns, resolver; /* A DNS name for more nodes, and the DNS server. */
    unsigned dns_nodes_max;
};

void haproxy_write(FILE *out, const struct haproxy_fleet *fleet, const struct spec *spec);
