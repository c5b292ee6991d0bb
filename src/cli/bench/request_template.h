/* The request that `bench` and `tune` send, as the user describes it in flags like curl's. */
#pragma once

#include "base/buffer.h"
#include "cli/common/flags.h"

#include <jansson.h>
#include <sys/socket.h>

struct request_template {
    const char *path, *data, *method;
    struct flag_list headers;
    struct buffer body;

    /* Set by request_template_address(). */
    struct sockaddr_storage address;
    struct buffer head;
};

/* Rows for a command's table of flags. */
/* clang-format off */
#define REQUEST_TEMPLATE_FLAGS(request)                                                                       \
    {FLAG_HEADING, .help = "The sample request"},                                                  \
    {FLAG_TEXT, "--data", "TEXT|@FILE", (void *)&(request).data, "its body (none)"},                \
    {FLAG_TEXT, "--path", "PATH", (void *)&(request).path, "with any query (the app's route)"},     \
    {FLAG_TEXT, "--method", "NAME", (void *)&(request).method, "GET, or POST with --data"},         \
    {FLAG_LIST, "--header", "'NAME: VALUE'", &(request).headers, "may be repeated"}
/* clang-format on */

/* Checks the flags and reads the body. Exits on a mistake. */
void request_template_read(struct request_template *request, const struct usage *usage);

/* Sets the address and HTTP head from a server's /status. Returns false after logging an error. */
bool request_template_address(struct request_template *request, json_t *status);

void request_template_fini(struct request_template *request);
