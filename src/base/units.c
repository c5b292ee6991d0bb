#include "base/units.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

int units_parse_bytes(const char *text, uint64_t *bytes)
{
    /* A bare K, M or G is decimal, as in Kubernetes. */
    static const struct {
        const char *names[2];
        double factor;
    } units[] = {
        {{"", "B"}, 1},          {{"K", "KB"}, 1e3},      {{"M", "MB"}, 1e6},
        {{"G", "GB"}, 1e9},      {{"T", "TB"}, 1e12},     {{"Ki", "KiB"}, 0x1p10},
        {{"Mi", "MiB"}, 0x1p20}, {{"Gi", "GiB"}, 0x1p30}, {{"Ti", "TiB"}, 0x1p40},
    };
    char *unit;
    double number = strtod(text, &unit);

    if (unit == text)
        return -EINVAL;
    unit += *unit == ' ';
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        double size = number * units[i].factor;
        if ((!strcasecmp(unit, units[i].names[0]) || !strcasecmp(unit, units[i].names[1])) &&
            size >= 0 && size < 0x1p62) {
            *bytes = (uint64_t)size;
            return 0;
        }
    }
    return -EINVAL;
}

struct units_text units_show_bytes(uint64_t bytes)
{
    static const char *const names[] = {"bytes", "KiB", "MiB", "GiB", "TiB"};
    struct units_text shown;
    double size = (double)bytes;
    size_t unit = 0;

    for (; size >= 1024 && unit + 1 < COUNT_OF(names); unit++)
        size /= 1024;
    snprintf(shown.text, sizeof shown.text, size < 100 ? "%.3g %s" : "%.0f %s", size, names[unit]);
    return shown;
}

struct units_text units_show_seconds(double seconds)
{
    double count = seconds < 1 ? seconds * 1000 : seconds;
    int decimals = count == 0 || count >= 10 ? 0 : count >= 1 ? 1 : 2;
    struct units_text shown;

    snprintf(shown.text, sizeof shown.text, "%.*f %s", decimals, count, seconds < 1 ? "ms" : "s");
    return shown;
}
