#include "http/router.h"

#include "base/alloc.h"
#include "base/units.h"

#include <errno.h>
#include <stdlib.h>

struct route {
    struct bytes prefix;
    void *target;
};

void router_fini(struct router *router)
{
    free(router->routes);
    *router = (struct router){0};
}

/* Returns whether `prefix` is a route, and sets `index` to where it is or would go. */
static bool search(const struct router *router, struct bytes prefix, size_t *index)
{
    size_t low = 0, high = router->count;

    while (low < high) {
        size_t middle = low + (high - low) / 2;
        struct bytes other = router->routes[middle].prefix;
        if (other.size != prefix.size ? other.size < prefix.size
                                      : memcmp(other.data, prefix.data, prefix.size) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    *index = low;
    return low < router->count && bytes_equal(router->routes[low].prefix, prefix);
}

int router_add(struct router *router, const char *prefix, void *target)
{
    struct route route = {bytes_from(prefix), target};
    size_t index;

    if (search(router, route.prefix, &index))
        return -EEXIST;
    router->routes = alloc_resize(router->routes, (router->count + 1) * sizeof route);
    memmove(router->routes + index + 1, router->routes + index,
            (router->count++ - index) * sizeof route);
    router->routes[index] = route;
    router->longest_bytes = units_max(router->longest_bytes, route.prefix.size);
    return 0;
}

void *router_find(const struct router *router, struct bytes path, struct bytes *rest)
{
    for (size_t end = units_min(path.size, router->longest_bytes) + 1, index; end-- > 0;) {
        bool ends_segment = end == path.size || path.data[end] == '/';
        if (ends_segment && search(router, (struct bytes){path.data, end}, &index)) {
            *rest = bytes_after(path, end);
            return router->routes[index].target;
        }
    }
    return NULL;
}
