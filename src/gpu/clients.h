/* Between the parts of gpus.h. gpus.c takes the samples and keeps the time; clients.c takes
 * each client's operation through its steps. */
#pragma once

#include "gpu/gpus.h"

/* Takes every operation as far as it can go, and calls back. Only for events from the loop. */
void clients_proceed(struct gpus *gpus);

/* Tells the ledgers who has been at work. Call it before giving them a sample. */
void clients_note_work(struct gpus *gpus);

/* As gpu_client_request_turn(), but it always calls back. */
void clients_await_turn(struct gpu_client *client, gpu_done *done);

/* Starts the checkpointer if there is none. cuInit takes seconds, which a park should not wait for.
 */
void clients_warm_checkpointer(struct gpus *gpus);

/* It calls nothing back. */
void clients_forget_all(struct gpus *gpus);

/* Begins a sample if one is due, and sets the timer. It calls nothing back. */
void gpus_schedule(struct gpus *gpus);
