#include "machine/cuda.h"

#include "base/alloc.h"

#include <stdio.h>
#include <stdlib.h>

/* cuCheckpointProcessLock() waits for queued GPU work, of which a drained replica has none. */
enum { LOCK_TIMEOUT_MS = 5000 };

static struct cu_api api;
static bool has_checkpoints;

char *cuda_load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    int version;

    if (!library)
        return alloc_format("the NVIDIA driver's CUDA library cannot be loaded (%s)", dlerror());
    if (!NVIDIA_FIND(api, library, cuInit) || !NVIDIA_FIND(api, library, cuDriverGetVersion) ||
        !NVIDIA_FIND(api, library, cuGetErrorString))
        return alloc_format("libcuda.so.1 is not a CUDA driver (%s)", dlerror());
    if (api.cuDriverGetVersion(&version) == CU_ERROR_STUB_LIBRARY)
        return alloc_string("libcuda.so.1 is the CUDA toolkit's stub, not a driver; take its "
                            "folder out of LD_LIBRARY_PATH");

    NVIDIA_FIND(api, library, cuDeviceGet);
    NVIDIA_FIND(api, library, cuDeviceGetUuid_v2);
    has_checkpoints = NVIDIA_FIND(api, library, cuDevicePrimaryCtxRetain) &&
                      NVIDIA_FIND(api, library, cuCheckpointProcessGetState) &&
                      NVIDIA_FIND(api, library, cuCheckpointProcessLock) &&
                      NVIDIA_FIND(api, library, cuCheckpointProcessCheckpoint) &&
                      NVIDIA_FIND(api, library, cuCheckpointProcessRestore) &&
                      NVIDIA_FIND(api, library, cuCheckpointProcessUnlock);
    return NULL;
}

static char *failure(const char *verb, unsigned code)
{
    const char *text = NULL;

    if (code == CU_SUCCESS)
        return NULL;
    api.cuGetErrorString(code, &text);
    return alloc_format("the driver could not %s: %s (CUDA error %u)", verb,
                        text ? text : "unknown error", code);
}

char *cuda_start(void)
{
    return failure("start", api.cuInit(0));
}

bool cuda_name_device(int ordinal, char uuid[static ML_DEVICE_UUID_V2_BUFFER_SIZE])
{
    struct cu_uuid raw;
    int device;

    if (!api.cuDeviceGet || !api.cuDeviceGetUuid_v2 || api.cuInit(0) ||
        api.cuDeviceGet(&device, ordinal) || api.cuDeviceGetUuid_v2(&raw, device))
        return false;

    int length = snprintf(uuid, ML_DEVICE_UUID_V2_BUFFER_SIZE, "GPU");
    for (size_t i = 0; i < sizeof raw.bytes; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        length += snprintf(uuid + length, sizeof "-ff", "%s%02x", starts_group ? "-" : "",
                           (unsigned char)raw.bytes[i]);
    }
    return true;
}

bool cuda_has_checkpoints(void)
{
    return has_checkpoints;
}

char *cuda_make_context(void)
{
    struct cu_context *context;

    return failure("make a context", api.cuDevicePrimaryCtxRetain(&context, 0));
}

bool cuda_is_used_by(pid_t pid)
{
    unsigned state;
    return api.cuCheckpointProcessGetState(pid, &state) == CU_SUCCESS;
}

char *cuda_park(pid_t pid, enum cuda_lock_result *result)
{
    struct cu_lock_arguments lock = {.timeoutMs = LOCK_TIMEOUT_MS};
    unsigned code = api.cuCheckpointProcessLock(pid, &lock);

    *result = CUDA_LOCKED;
    if (code == CU_ERROR_NOT_INITIALIZED) {
        *result = CUDA_NO_CONTEXT;
        return NULL;
    }
    if (code == CU_ERROR_NOT_READY) {
        *result = CUDA_BUSY;
        return alloc_string("it is still running kernels, although it has no request");
    }
    if (code) {
        *result = CUDA_REFUSED;
        return failure("lock it", code);
    }
    return failure("checkpoint it",
                   api.cuCheckpointProcessCheckpoint(pid, &(struct cu_arguments){0}));
}

char *cuda_wake(pid_t pid)
{
    unsigned state;

    if (api.cuCheckpointProcessGetState(pid, &state) != CU_SUCCESS)
        state = CU_STATE_CHECKPOINTED;
    if (state == CU_STATE_RUNNING)
        return NULL;
    unsigned code = state == CU_STATE_LOCKED
                        ? CU_SUCCESS
                        : api.cuCheckpointProcessRestore(pid, &(struct cu_arguments){0});
    if (code)
        return failure("restore it", code);
    return failure("unlock it", api.cuCheckpointProcessUnlock(pid, &(struct cu_arguments){0}));
}
