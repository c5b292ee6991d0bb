/* Tests for whether an address or a name is loopback.
 *
 * A loopback port keeps other machines out, but not the web pages that its user visits. The Host
 * and Origin headers identify a request from such a page. */
#pragma once

#include "base/bytes.h"

bool loopback_has_address(const char *address);

/* Tests a Host header's value. Any port is accepted, since a tunnel has its own. */
bool loopback_has_host(struct bytes host);
