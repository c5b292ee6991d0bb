/* The CUDA driver, for moving another process's device memory to the host and back.
 *
 * Any of this may block for ever, so it is for a process that can be killed. It makes no context,
 * and so takes no device memory. A `char *` that is returned is NULL or says what went wrong, and
 * the caller frees it. After cuda_start(), any thread may park and wake. */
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

/* False if cuda_load() or cuda_start() has found that the driver has no checkpoints. */
bool cuda_can_park(void);

char *cuda_park(pid_t pid);
char *cuda_wake(pid_t pid);
