#include "spec/sources.h"

#include <sys/stat.h>

json_t *sources_stamp(const char *path)
{
    struct stat file;

    if (stat(path, &file))
        return json_string("");
    return json_sprintf("%lld.%ld %lld", (long long)file.st_ctim.tv_sec, file.st_ctim.tv_nsec,
                        (long long)file.st_size);
}

const char *sources_find_change(json_t *sources)
{
    const char *path;
    json_t *recorded;

    json_object_foreach (sources, path, recorded) {
        json_t *present = sources_stamp(path);
        bool is_same = json_equal(present, recorded);
        json_decref(present);
        if (!is_same)
            return path;
    }
    return NULL;
}
