/* The CUDA driver, for moving another process's device memory to the host and back.
 *
 * Any call may block for ever, so use these only in a process that can be killed. Only
 * cuda_make_context() takes device memory. A `char *` that is returned is NULL or says what went
 * wrong, and the caller frees it. After cuda_start(), any thread may park and wake. */
#pragma once

#include "machine/nvidia.h"

#include <stdbool.h>
#include <sys/types.h>

/* Loads the library, which is quick. The functions below need this to have succeeded. */
char *cuda_load(void);

/* Initialises the driver, which can take seconds. */
char *cuda_start(void);

/* Starts CUDA, and gets the UUID of its device `ordinal` as NVML spells it. False on failure. */
bool cuda_name_device(int ordinal, char uuid[static ML_DEVICE_UUID_V2_BUFFER_SIZE]);

/* Whether the library has the calls for parking, which does not mean that they work. The functions
 * below need this to be true. */
bool cuda_has_checkpoints(void);

/* Makes a context on the first visible device, unless there is one already. */
char *cuda_make_context(void);

bool cuda_is_used_by(pid_t pid); /* Whether that process has started CUDA. */

/* The result of locking a process's CUDA calls to park it. Any but CUDA_LOCKED leaves it intact and
 * running. */
enum cuda_lock_result {
    CUDA_LOCKED,
    CUDA_NO_CONTEXT, /* There is nothing to park, or to wake afterwards. This is no error. */
    CUDA_BUSY,       /* Its kernels did not finish in time. */
    CUDA_REFUSED,    /* The driver would not lock it. */
};

/* Locks the process's CUDA calls, and moves its device memory to the host. */
char *cuda_park(pid_t pid, enum cuda_lock_result *result);

/* Restores and unlocks the process, however far a park or an earlier wake had come. */
char *cuda_wake(pid_t pid);
