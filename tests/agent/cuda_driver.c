/* Stands in for libcuda and libnvidia-ml on a host with four GPUs. Like the real driver, it reads
   CUDA_VISIBLE_DEVICES once, as it starts, and is of no use in a fork of a process that has started it. */
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3, GPUS = 4 };
static pid_t started_in;
static int visible;

int cuInit(unsigned flags) {
    if (!started_in) {
        const char *list = getenv("CUDA_VISIBLE_DEVICES");
        started_in = getpid();
        visible = list ? *list != 0 : GPUS;
        for (; list && *list; list++) visible += *list == ',';
    }
    return started_in == getpid() ? SUCCESS : NOT_INITIALIZED;
}

int cuDeviceGetCount(int *count) {
    *count = visible;
    return started_in == getpid() ? SUCCESS : NOT_INITIALIZED;
}

int nvmlInit(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(int *count) {
    *count = GPUS;
    return SUCCESS;
}
