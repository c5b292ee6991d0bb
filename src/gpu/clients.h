/* Between the parts of gpus.h. gpus.c takes the samples and keeps the time; clients.c takes
 * each tenant's operation through its steps. */
#pragma once

#include "gpu/gpus.h"

/* Takes every operation as far as it can go, and calls back. Only for events from the loop. */
void tenants_proceed(struct gpus *gpus);

/* Tells the ledgers who has been at work. Call it before giving them a sample. */
void tenants_note_work(struct gpus *gpus);

/* As gpu_client_request_turn(), but it always calls back. */
void tenants_await_turn(struct gpu_client *tenant, gpu_done *done);

/* Starts the parker if there is none. cuInit takes seconds, which a park should not wait for. */
void tenants_warm_parker(struct gpus *gpus);

/* It calls nothing back. */
void tenants_forget_all(struct gpus *gpus);

/* Begins a sample if one is due, and sets the timer. It calls nothing back. */
void gpus_schedule(struct gpus *gpus);
