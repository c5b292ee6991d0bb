/* The CUDA driver, for moving another process's device memory to the host and back.
 *
 * Any of this may block for ever, so it is for a process that can be killed. Only
 * cuda_make_context() takes device memory. A `char *` that is returned is NULL or says what went
 * wrong, and the caller frees it. After cuda_start(), any thread may park and wake. */
#pragma once

#include "machine/nvidia.h"

#include <stdbool.h>
#include <sys/types.h>

/* Loads the library, which is quick. The rest need this to have succeeded. */
char *cuda_load(void);

/* Initialises the driver, which can take seconds. */
char *cuda_start(void);

/* The UUID of CUDA's device `ordinal`, as NVML spells it. False if there is none, or no telling. */
bool cuda_name_device(int ordinal, char uuid[static ML_DEVICE_UUID_V2_BUFFER_SIZE]);

/* Whether the library has the calls for parking, which does not mean that they work. The rest need
 * this to be true. */
bool cuda_has_checkpoints(void);

/* On the first visible device, unless there is one already. */
char *cuda_make_context(void);

/* Whether a process in the group that `leader` leads, other than itself, uses CUDA. */
bool cuda_is_used_by_children(pid_t leader);

/* In each case the process is running and unharmed. */
enum cuda_hitch {
    CUDA_NO_HITCH,
    CUDA_NO_CONTEXT, /* There is nothing to park, or to wake afterwards. This is no error. */
    CUDA_BUSY,       /* Its kernels did not finish in time. */
    CUDA_REFUSED,    /* The driver would not lock it. */
};

char *cuda_park(pid_t pid, enum cuda_hitch *hitch);

/* Makes it run again, however far a park or an earlier wake had come. */
char *cuda_wake(pid_t pid);
