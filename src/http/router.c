#include "http/router.h"

#include "base/alloc.h"
#include "base/units.h"

#include <errno.h>
#include <search.h>
#include <stdlib.h>

struct route {
    struct bytes prefix; /* First, so that a bare prefix can be compared with a route. */
    void *target;
};

static int compare(const void *first, const void *second)
{
    const struct bytes *a = first, *b = second;

    return a->size == b->size ? memcmp(a->data, b->data, a->size) : a->size < b->size ? -1 : 1;
}

void router_fini(struct router *router)
{
    tdestroy(router->routes, free);
    *router = (struct router){0};
}

int router_add(struct router *router, const char *prefix, void *target)
{
    struct route route = {bytes_from(prefix), target};

    if (tfind(&route, &router->routes, compare))
        return -EEXIST;
    tsearch(memcpy(alloc_resize(NULL, sizeof route), &route, sizeof route), &router->routes,
            compare);
    router->longest_bytes = units_max(router->longest_bytes, route.prefix.size);
    return 0;
}

void *router_find(const struct router *router, struct bytes path, struct bytes *rest)
{
    for (size_t end = units_min(path.size, router->longest_bytes) + 1; end-- > 0;) {
        bool ends_segment = end == path.size || path.data[end] == '/';
        const struct route *const *found =
            ends_segment ? tfind(&(struct bytes){path.data, end}, &router->routes, compare) : NULL;
        if (found) {
            *rest = bytes_after(path, end);
            return (*found)->target;
        }
    }
    return NULL;
}
