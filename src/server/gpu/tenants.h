/* Between the two halves of gpus.h. gpus.c takes the samples and keeps the time; tenants.c takes
 * each tenant's operation through its steps. */
#pragma once

#include "server/gpu/gpus.h"

/* Takes every operation as far as it can go, and calls back. Only for events from the loop. */
void tenants_proceed(struct gpus *gpus);

/* It calls nothing back. */
void tenants_forget_all(struct gpus *gpus);

/* Begins a sample if one is due, and sets the timer. It calls nothing back. */
void gpus_schedule(struct gpus *gpus);
