#include "http/loopback.h"

#include <arpa/inet.h>
#include <stdio.h>

bool loopback_has_address(const char *address)
{
    struct in_addr four;
    struct in6_addr six;

    if (inet_pton(AF_INET, address, &four) == 1)
        return ntohl(four.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return inet_pton(AF_INET6, address, &six) == 1 && IN6_IS_ADDR_LOOPBACK(&six);
}

bool loopback_has_host(struct bytes host)
{
    bool has_brackets = host.size && host.data[0] == '[';
    struct bytes name =
        has_brackets ? bytes_before(bytes_after(host, 1), ']') : bytes_before(host, ':');
    char address[INET6_ADDRSTRLEN];

    return bytes_equal_nocase(name, BYTES("localhost")) ||
           (snprintf(address, sizeof address, "%.*s", BYTES_ARGS(name)) < (int)sizeof address &&
            loopback_has_address(address));
}
