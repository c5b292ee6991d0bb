#include "http/h1/progress.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    STEP_BYTES = 512,           /* The least that counts as progress, so our pings do not. */
    SOCK_DIAG_AFTER_MS = 10000, /* Few clients stall this long, so the query is rare. */
    RETRANSMITS_MAX = 3,        /* More in a row mean that the client is gone, not slow. */
};

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

uint64_t progress_undelivered_bytes(int fd)
{
    int bytes = 0;

    ioctl(fd, SIOCOUTQ, &bytes);
    return (uint64_t)bytes;
}

static void copy_endpoint(const union address *address, uint32_t host[4], uint16_t *port)
{
    if (address->any.sa_family == AF_INET)
        memcpy(host, &address->v4.sin_addr, sizeof address->v4.sin_addr);
    else
        memcpy(host, &address->v6.sin6_addr, sizeof address->v6.sin6_addr);
    *port = address->v4.sin_port; /* The port is at the same offset in both families. */
}

/* Asks sock_diag(7) what the peer has not read. Works only for TCP in our network namespace. */
static bool query_unread_bytes(int fd, uint64_t *unread_bytes)
{
    union address ours = {0}, theirs = {0};

    if (getsockname(fd, &ours.any, &(socklen_t){sizeof ours}) ||
        getpeername(fd, &theirs.any, &(socklen_t){sizeof theirs}) || ours.any.sa_family == AF_UNIX)
        return false;

    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } question = {
        {.nlmsg_len = sizeof question,
         .nlmsg_type = SOCK_DIAG_BY_FAMILY,
         .nlmsg_flags = NLM_F_REQUEST},
        {.sdiag_family = (uint8_t)ours.any.sa_family,
         .sdiag_protocol = IPPROTO_TCP,
         .id.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}},
    };
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } answer = {0};
    copy_endpoint(&theirs, question.body.id.idiag_src, &question.body.id.idiag_sport);
    copy_endpoint(&ours, question.body.id.idiag_dst, &question.body.id.idiag_dport);

    int kernel = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
    if (kernel < 0)
        return false;
    bool is_found = send(kernel, &question, sizeof question, 0) > 0 &&
                    recv(kernel, &answer, sizeof answer, 0) == sizeof answer &&
                    answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
                    answer.body.idiag_state != TCP_LISTEN;
    close(kernel);
    *unread_bytes = answer.body.idiag_rqueue;
    return is_found;
}

static void check_peer_socket(struct progress *progress, int fd, uint64_t now_ms)
{
    uint64_t unread_bytes;

    if (!query_unread_bytes(fd, &unread_bytes))
        return;
    bool has_read = progress->knows_unread && unread_bytes + STEP_BYTES <= progress->unread_bytes;
    if (has_read)
        progress->moved_ms = now_ms;
    if (has_read || !progress->knows_unread)
        progress->unread_bytes = unread_bytes;
    progress->knows_unread = true;
}

static bool is_unreachable(int fd)
{
    struct tcp_info info = {0};

    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_retransmits > RETRANSMITS_MAX;
}

static uint64_t grace_ns(const struct progress *progress)
{
    uint64_t taken_bytes =
        units_less(progress->acked_bytes,
                   progress->before_bytes + (progress->knows_unread ? progress->unread_bytes : 0));

    return SECONDS(units_min(taken_bytes, PROGRESS_HIDDEN_BYTES_MAX) / PROGRESS_SLOW_BYTES_PER_S);
}

bool progress_has_stopped(struct progress *progress, int fd, uint64_t queued_bytes,
                          uint64_t timeout_ns, uint64_t now_ms)
{
    uint64_t acked_bytes =
        units_less(progress->sent_bytes, queued_bytes + progress_undelivered_bytes(fd));

    if (acked_bytes >= progress->acked_bytes + STEP_BYTES) {
        progress->acked_bytes = acked_bytes;
        progress->moved_ms = now_ms;
        progress->knows_unread = false;
    }
    if (now_ms - progress->moved_ms > SOCK_DIAG_AFTER_MS)
        check_peer_socket(progress, fd, now_ms);

    uint64_t still_ns = MS(now_ms - progress->moved_ms);
    return still_ns >= timeout_ns &&
           (still_ns >= timeout_ns + grace_ns(progress) || is_unreachable(fd));
}
