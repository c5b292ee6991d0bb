#include "machine/visible.h"

#include "base/alloc.h"
#include "base/units.h"
#include "machine/cuda.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

static struct nvml_device *find_by_uuid(struct nvml *nvml, const char *prefix)
{
    struct nvml_device *found = NULL;

    if (strncmp(prefix, "GPU-", 4) != 0)
        return NULL;
    for (unsigned i = 0; i < nvml->count; i++) {
        if (strncasecmp(nvml->devices[i].uuid, prefix, strlen(prefix)) != 0)
            continue;
        if (found)
            return NULL;
        found = &nvml->devices[i];
    }
    return found;
}

/* Whether CUDA's order is ours, which is the bus's. By default CUDA puts faster models first. */
static bool orders_agree(const struct nvml *nvml, const char *order)
{
    if (order && !strcmp(order, "PCI_BUS_ID"))
        return true;
    for (unsigned i = 1; i < nvml->count; i++)
        if (strcmp(nvml->devices[i].name, nvml->devices[0].name) != 0)
            return false;
    return true;
}

/* A flawed device that CUDA skips may have the same number as the next device, which then wins. */
static struct nvml_device *find_by_number(struct nvml *nvml, unsigned long number)
{
    struct nvml_device *found = NULL;

    for (unsigned i = 0; i < nvml->count; i++)
        if (nvml->devices[i].number == number && (!found || found->flaw))
            found = &nvml->devices[i];
    return found;
}

/* Returns the device that an entry names. CUDA numbers visible devices by `position` in the mask.
 */
static struct nvml_device *find(struct nvml *nvml, const char *entry, unsigned position,
                                const char *order)
{
    char uuid[ML_DEVICE_UUID_V2_BUFFER_SIZE];

    if (!isdigit((unsigned char)*entry))
        return find_by_uuid(nvml, entry);
    struct nvml_device *device = find_by_number(nvml, strtoul(entry, NULL, 10));
    if (device && !orders_agree(nvml, order)) {
        free(cuda_start()); /* If CUDA cannot start, the next call fails too. */
        if (cuda_name_device((int)position, uuid))
            return find_by_uuid(nvml, uuid);
    }
    return device;
}

static char *read_mask(struct visible *visible, struct nvml *nvml, const char *mask,
                       const char *order)
{
    char *copy = alloc_string(mask), *rest = copy;
    bool is_repeated = false;

    for (char *entry; !is_repeated && (entry = strsep(&rest, ","));) {
        entry += strspn(entry, " ");
        entry[strcspn(entry, " ")] = '\0';
        struct nvml_device *device = find(nvml, entry, visible->count, order);
        if (!device)
            break;
        for (unsigned i = 0; i < visible->count; i++)
            is_repeated |= visible->devices[i] == device;
        if (!is_repeated)
            visible->devices[visible->count++] = device;
    }
    free(copy);

    if (is_repeated) {
        visible->count = 0;
        return alloc_format("CUDA_VISIBLE_DEVICES=%s names a GPU twice, which hides them all",
                            mask);
    }
    if (visible->count)
        return NULL;
    if (!*mask)
        return alloc_string("CUDA_VISIBLE_DEVICES is empty, which hides every GPU");
    if (!strncmp(mask, "MIG-", 4))
        return alloc_string("CUDA_VISIBLE_DEVICES names a MIG instance, which hotdesk does not "
                            "support");
    return alloc_format("CUDA_VISIBLE_DEVICES=%s does not begin with a GPU of this machine, which "
                        "has %u",
                        mask, nvml->count);
}

char *visible_choose(struct visible *visible, struct nvml *nvml, const char *mask,
                     const char *order)
{
    struct visible named = {0};
    char *absence = mask ? read_mask(&named, nvml, mask, order) : NULL;

    for (unsigned i = 0; !mask && i < nvml->count; i++)
        named.devices[named.count++] = &nvml->devices[i];

    *visible = (struct visible){0};
    for (unsigned i = 0; i < named.count; i++)
        if (!named.devices[i]->flaw)
            visible->devices[visible->count++] = named.devices[i];
        else if (!visible->flawed)
            visible->flawed = named.devices[i];
    if (visible->flawed && !visible->count)
        return alloc_format("GPU %u %s", visible->flawed->index, visible->flawed->flaw);
    return absence;
}

bool visible_may_have_others(void)
{
    static const char *const drivers[] = {"/dev/nvidiactl", "/dev/nvmap", "/dev/dxg", "/dev/kfd"};
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");

    if (mask)
        return *mask;
    for (size_t i = 0; i < COUNT_OF(drivers); i++)
        if (!access(drivers[i], F_OK))
            return true;
    return false;
}
