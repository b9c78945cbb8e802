/* A stand-in for libnvidia-ml.so.1, driven through the real pynvml: four GPUs, of which the job may not open the third.
   STAND_IN=hang or crash makes it misbehave as a sick driver does; worn gives the first GPU errors and a process. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, INSUFFICIENT_SIZE = 7 };
struct pci { char legacy[16]; unsigned numbers[5]; char bus_id[32]; };

int nvmlInitWithFlags(unsigned flags) {
    const char *mode = getenv("STAND_IN");
    if (mode && !strcmp(mode, "hang")) for (;;) pause();
    if (mode && !strcmp(mode, "crash")) abort();
    return SUCCESS;
}
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return index == 2 ? NO_PERMISSION : SUCCESS; }
int nvmlDeviceGetName(long handle, char *name, unsigned size) { snprintf(name, size, "Stand-in"); return SUCCESS; }
int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) { snprintf(uuid, size, "GPU-%ld", handle); return SUCCESS; }
int nvmlDeviceGetPciInfo_v3(long handle, struct pci *pci) { sprintf(pci->bus_id, "00000000:F%ld:00.0", handle); return SUCCESS; }
int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates) { rates[0] = 20 * handle; return SUCCESS; }
int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) { return NOT_SUPPORTED; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "550.54.15"); return SUCCESS; }
int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) { *major = 9; *minor = 0; return SUCCESS; }
static int worn(long handle) { return handle == 1 && getenv("STAND_IN") && !strcmp(getenv("STAND_IN"), "worn"); }
int nvmlDeviceGetTotalEccErrors(long handle, int kind, int since, long *count) { *count = 3 * worn(handle); return SUCCESS; }
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, unsigned *pid) {
    *count = worn(handle);
    if (*count && pid) *pid = 4711;
    return *count && !pid ? INSUFFICIENT_SIZE : SUCCESS;
}
