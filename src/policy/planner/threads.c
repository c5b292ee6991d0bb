#include "policy/planner/threads.h"

void threads_share(struct threads_need *claims, size_t count, double cores)
{
    double left = cores, sharers = 0;

    for (size_t i = 0; i < count; i++) {
        double replicas = claims[i].replicas ? claims[i].replicas : 1;
        if (claims[i].cpus < 0)
            sharers += replicas;
        else
            left -= claims[i].cpus * replicas;
    }
    for (size_t i = 0; i < count; i++) {
        double most = cores / (claims[i].replicas ? claims[i].replicas : 1);
        double wanted = claims[i].cpus < 0 ? left / sharers : claims[i].cpus;
        double granted = wanted < most ? wanted : most;
        claims[i].threads = granted < 1 ? 1 : (uint32_t)granted;
    }
}
