/* The processors of this machine, or of this container. */
#pragma once

/* Returns how many cores this process may keep busy: those that it may run on, or its cgroup's
 * quota if that is less, in which case it may be a fraction. */
double cores_available(void);
