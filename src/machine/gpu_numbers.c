#include "machine/gpu_numbers.h"

#include "base/alloc.h"
#include "base/units.h"
#include "machine/cuda.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* For each number, the UUID of the GPU that it selects, or "". */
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
        is_sure &= !device->flaw && device->number == i;
    }
    return is_sure;
}

/* Forks a child to ask which GPU a number selects. CUDA reads its mask only once per process. */
static pid_t ask(unsigned number, struct answers *answers)
{
    pid_t child = fork();

    if (child)
        return child;
    char *mask = alloc_format("%u", number);
    setenv("CUDA_VISIBLE_DEVICES", mask, 1);
    setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", 1);
    free(mask);
    free(cuda_start()); /* If CUDA cannot start, the next call fails too. */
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

void numbers_assign(struct nvml *nvml)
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
        if (!find_number(&nvml->devices[i], answers) && !nvml->devices[i].flaw)
            nvml->devices[i].flaw = "is not among CUDA's devices";
    munmap(answers, sizeof *answers);
}
