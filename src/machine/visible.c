#include "machine/visible.h"

#include "base/alloc.h"
#include "base/units.h"
#include "machine/cuda.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* ---- Numbering ---- */

/* For each index in CUDA_VISIBLE_DEVICES, the UUID of the GPU that it selects, or "". */
struct answers {
    char uuids[NVML_DEVICES_MAX][ML_DEVICE_UUID_V2_BUFFER_SIZE];
};

/* Numbers the devices in bus order. Returns whether CUDA is sure to number them the same. */
static bool number_in_bus_order(struct nvml *nvml)
{
    bool is_sure = !nvml->refused_count;

    for (unsigned i = 0; i < nvml->count; i++) {
        struct nvml_device *device = &nvml->devices[i];
        device->number = 0;
        for (unsigned j = 0; j < nvml->count; j++) {
            uint64_t address = nvml->devices[j].bus_address;
            device->number +=
                address == device->bus_address ? j < i : address < device->bus_address;
        }
        is_sure &= !device->unusable_reason && device->number == i;
    }
    return is_sure;
}

/* Asks CUDA which GPU `number` selects, in a child: CUDA_VISIBLE_DEVICES is read once a process. */
static pid_t ask(unsigned number, struct answers *answers)
{
    pid_t child = fork();

    if (child)
        return child;
    char *mask = alloc_format("%u", number);
    setenv("CUDA_VISIBLE_DEVICES", mask, 1);
    setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", 1);
    free(mask);
    _exit(cuda_name_device(0, answers->uuids[number]) ? EXIT_SUCCESS : EXIT_FAILURE);
}

static bool find_number(struct nvml_device *device, const struct answers *answers)
{
    for (unsigned number = 0; number < NVML_DEVICES_MAX; number++) {
        if (!strcmp(answers->uuids[number], device->uuid)) {
            device->number = number;
            return true;
        }
    }
    return false;
}

/* Sets each device's `number`, which selects it in CUDA_VISIBLE_DEVICES under PCI_BUS_ID order, and
 * marks as unusable any that no number selects. On most machines the number is NVML's index. Where
 * it may not be, because a device is refused, lost or unusable, or NVML's order is not the bus's,
 * CUDA is asked, which takes as long as cuInit. */
static void assign_numbers(struct nvml *nvml)
{
    unsigned count = (unsigned)units_min(nvml->count + nvml->refused_count, NVML_DEVICES_MAX);
    pid_t children[NVML_DEVICES_MAX];
    bool has_answer = false;

    if (number_in_bus_order(nvml))
        return;
    struct answers *answers =
        mmap(NULL, sizeof *answers, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (answers == MAP_FAILED)
        return;
    for (unsigned number = 0; number < count; number++)
        children[number] = ask(number, answers);
    for (unsigned number = 0; number < count; number++) {
        if (children[number] > 0)
            waitpid(children[number], NULL, 0);
        has_answer |= answers->uuids[number][0] != '\0';
    }
    for (unsigned i = 0; has_answer && i < nvml->count; i++)
        if (!find_number(&nvml->devices[i], answers) && !nvml->devices[i].unusable_reason)
            nvml->devices[i].unusable_reason = "is not among CUDA's devices";
    munmap(answers, sizeof *answers);
}

/* ---- Reading CUDA_VISIBLE_DEVICES ---- */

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

/* Returns the device with this CUDA index, or NULL. If an unusable device, which CUDA skips, shares
 * the index with a usable one, the usable one is chosen. */
static struct nvml_device *find_by_number(struct nvml *nvml, unsigned long number)
{
    struct nvml_device *found = NULL;

    for (unsigned i = 0; i < nvml->count; i++)
        if (nvml->devices[i].number == number && (!found || found->unusable_reason))
            found = &nvml->devices[i];
    return found;
}

/* Returns the device that an entry of CUDA_VISIBLE_DEVICES names, or NULL. `position` is the
 * entry's place in that list, which is also CUDA's ordinal for the device. */
static struct nvml_device *find(struct nvml *nvml, const char *entry, unsigned position,
                                const char *order)
{
    char uuid[ML_DEVICE_UUID_V2_BUFFER_SIZE];

    if (!isdigit((unsigned char)*entry))
        return find_by_uuid(nvml, entry);
    struct nvml_device *device = find_by_number(nvml, strtoul(entry, NULL, 10));
    if (device && !orders_agree(nvml, order) && cuda_name_device((int)position, uuid))
        return find_by_uuid(nvml, uuid);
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

    assign_numbers(nvml);
    char *no_gpu_reason = mask ? read_mask(&named, nvml, mask, order) : NULL;

    for (unsigned i = 0; !mask && i < nvml->count; i++)
        named.devices[named.count++] = &nvml->devices[i];

    *visible = (struct visible){0};
    for (unsigned i = 0; i < named.count; i++)
        if (!named.devices[i]->unusable_reason)
            visible->devices[visible->count++] = named.devices[i];
        else if (!visible->unusable)
            visible->unusable = named.devices[i];
    if (visible->unusable && !visible->count)
        return alloc_format("GPU %u %s", visible->unusable->index,
                            visible->unusable->unusable_reason);
    return no_gpu_reason;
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
