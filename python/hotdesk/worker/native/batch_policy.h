/* policy/queue/batch.h as a Python type, on the monotonic clock. */
#pragma once

#include "module.h"

extern PyType_Spec batch_policy_spec;
