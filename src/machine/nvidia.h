/* The little of NVML and of the CUDA driver API that we use, declared by hand so that hotdesk
 * builds without NVIDIA's headers. tests/test_driver_declarations.py holds all of it against them.
 *
 * Each function is a member named as its symbol is. Those with a version must be asked for by it:
 * the plain symbols still exist, with older layouts. */
#pragma once

#include <dlfcn.h>

/* ---- libnvidia-ml.so.1 ---- */

enum {
    ML_SUCCESS = 0,
    ML_ERROR_NOT_SUPPORTED = 3,
    ML_ERROR_NO_PERMISSION = 4,
    ML_ERROR_INSUFFICIENT_SIZE = 7,
    ML_ERROR_DRIVER_NOT_LOADED = 9,
    ML_ERROR_GPU_IS_LOST = 15,
    ML_ERROR_LIB_RM_VERSION_MISMATCH = 18,

    ML_COMPUTEMODE_PROHIBITED = 2,
    ML_COMPUTEMODE_EXCLUSIVE_PROCESS = 3,
    ML_DEVICE_MIG_ENABLE = 1,
    ML_DEVICE_UUID_V2_BUFFER_SIZE = 96,
    ML_DEVICE_NAME_V2_BUFFER_SIZE = 96,
};

struct ml_device;

struct ml_memory {
    unsigned long long total, free, used;
};

struct ml_pci {
    char busIdLegacy[16];
    unsigned domain, bus, device, pciDeviceId, pciSubSystemId;
    char busId[32];
};

struct ml_process {
    unsigned pid;
    unsigned long long usedGpuMemory; /* All ones if it is not known. */
    unsigned gpuInstanceId, computeInstanceId;
};

struct ml_utilization {
    unsigned gpu, memory;
};

struct ml_process_sample {
    unsigned pid;
    unsigned long long timeStamp;
    unsigned smUtil, memUtil, encUtil, decUtil;
};

struct ml_api {
    unsigned (*nvmlInit_v2)(void);
    const char *(*nvmlErrorString)(unsigned code);
    unsigned (*nvmlDeviceGetCount_v2)(unsigned *count);
    unsigned (*nvmlDeviceGetHandleByIndex_v2)(unsigned index, struct ml_device **device);
    unsigned (*nvmlDeviceGetUUID)(struct ml_device *device, char *text, unsigned size);
    unsigned (*nvmlDeviceGetName)(struct ml_device *device, char *text, unsigned size);
    unsigned (*nvmlDeviceGetPciInfo_v3)(struct ml_device *device, struct ml_pci *pci);
    unsigned (*nvmlDeviceGetMemoryInfo)(struct ml_device *device, struct ml_memory *memory);
    unsigned (*nvmlDeviceGetComputeMode)(struct ml_device *device, unsigned *mode);
    unsigned (*nvmlDeviceGetMigMode)(struct ml_device *device, unsigned *now, unsigned *pending);
    unsigned (*nvmlDeviceGetComputeRunningProcesses_v2)(struct ml_device *device, unsigned *count,
                                                        struct ml_process *processes);
    unsigned (*nvmlDeviceGetComputeRunningProcesses_v3)(struct ml_device *device, unsigned *count,
                                                        struct ml_process *processes);
    unsigned (*nvmlDeviceGetUtilizationRates)(struct ml_device *device,
                                              struct ml_utilization *rates);
    unsigned (*nvmlDeviceGetProcessUtilization)(struct ml_device *device,
                                                struct ml_process_sample *samples, unsigned *count,
                                                unsigned long long since_us);
};

/* ---- libcuda.so.1 ---- */

enum {
    CU_SUCCESS = 0,
    CU_ERROR_NOT_INITIALIZED = 3,
    CU_ERROR_STUB_LIBRARY = 34,
    CU_ERROR_NOT_READY = 600,
};

enum {
    CU_STATE_RUNNING = 0,
    CU_STATE_LOCKED = 1,
    CU_STATE_CHECKPOINTED = 2,
};

struct cu_context;

struct cu_uuid {
    char bytes[16];
};

/* Later drivers give meaning to what is reserved in these two structs, so it must be zero. */
struct cu_lock_arguments {
    unsigned timeoutMs, unused;
    unsigned long long reserved[7];
};

struct cu_arguments {
    unsigned long long reserved[8];
};

struct cu_api {
    unsigned (*cuInit)(unsigned flags);
    unsigned (*cuDriverGetVersion)(int *version);
    unsigned (*cuGetErrorString)(unsigned code, const char **text);
    unsigned (*cuDeviceGet)(int *device, int ordinal);
    unsigned (*cuDeviceGetUuid_v2)(struct cu_uuid *uuid, int device);
    unsigned (*cuDevicePrimaryCtxRetain)(struct cu_context **context, int device);
    unsigned (*cuCheckpointProcessGetState)(int pid, unsigned *state);
    unsigned (*cuCheckpointProcessLock)(int pid, struct cu_lock_arguments *arguments);
    unsigned (*cuCheckpointProcessCheckpoint)(int pid, struct cu_arguments *arguments);
    unsigned (*cuCheckpointProcessRestore)(int pid, struct cu_arguments *arguments);
    unsigned (*cuCheckpointProcessUnlock)(int pid, struct cu_arguments *arguments);
};

/* Fills in one member from a library that dlopen() gave. It is NULL if the driver lacks it. */
#define NVIDIA_FIND(api, library, symbol)                                                          \
    ((api).symbol = (__typeof__((api).symbol))dlsym(library, #symbol))
