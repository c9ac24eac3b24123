/* A fake libcuda, compiled against NVIDIA's cuda.h, so its prototypes are theirs.
 *
 * It shares its settings with the fake NVML. See machine.py for the keys. Each GPU has 16 MiB, and
 * time passes only by copies, so the measured speeds are exact.
 */
#include "../nvml/settings.h"

#include <cuda.h>
#include <stdint.h>

#define ENTER(gpu) do { int code = obey(__func__, gpu); if (code) return code; } while (0)
#define IN_CONTEXT if (current < 0) return CUDA_ERROR_INVALID_CONTEXT; ENTER(current)

static int visible[64], count = -1, current = -1;
static char uuids[64][64], peers[64][64];
static size_t used[64];
static double milliseconds;

static int gpu_of(CUcontext context) { return (long)context - 1; }

CUresult cuInit(unsigned int flags) {
    if (count >= 0) return 0;
    ENTER(NO_GPU);
    record("cuinit");
    count = 0;
    /* CUDA's order is not NVML's. */
    for (int gpu = number(0, "count") - 1; gpu >= 0; gpu--) {
        char start[64];
        snprintf(start, sizeof start, "%.34s", text("%d.uuid", gpu) + 4);
        const char *named = strstr(getenv("CUDA_VISIBLE_DEVICES") ?: text("%d.uuid", gpu), start);
        if (!named || number(0, "%d.hidden", gpu)) continue;
        snprintf(uuids[gpu], sizeof *uuids, "%.36s", named);
        visible[count++] = gpu;
    }
    return count ? 0 : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *out) { *out = count; return count < 0 ? CUDA_ERROR_NOT_INITIALIZED : 0; }
CUresult cuDeviceGet(CUdevice *out, int ordinal) { *out = ordinal; return 0; }

CUresult cuDeviceGetUuid_v2(CUuuid *out, CUdevice device) {
    const char *digits = uuids[visible[device]];
    for (int at = 0; at < 16; at++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", (unsigned char *)out->bytes + at);
    }
    return 0;
}

CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice device) {
    *out = attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED && number(0, "integrated");
    return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) {
    char what[32];
    ENTER(visible[device]);
    snprintf(what, sizeof what, "context%d", visible[device]);
    record(what);
    *out = (CUcontext)(1L + visible[device]);
    return 0;
}

CUresult cuCtxSetCurrent(CUcontext context) { current = gpu_of(context); return 0; }
CUresult cuCtxSynchronize(void) { IN_CONTEXT; return 0; }

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT;
    *total = number(16, "%d.cuda_mib", current) << 20;
    *free = *total - used[current];
    return 0;
}

CUresult cuMemAlloc(CUdeviceptr *out, size_t size) {
    IN_CONTEXT;
    if (used[current] + size > number(16, "%d.cuda_mib", current) << 20) return CUDA_ERROR_OUT_OF_MEMORY;
    used[current] += size;
    *out = (CUdeviceptr)malloc(size);
    return 0;
}

CUresult cuMemHostAlloc(void **out, size_t size, unsigned int flags) { IN_CONTEXT; *out = malloc(size); return 0; }

CUresult cuMemsetD32(CUdeviceptr address, unsigned int value, size_t words) {
    IN_CONTEXT;
    while (words--) ((uint32_t *)address)[words] = value;
    return 0;
}

CUresult cuMemcpyDtoH(void *host, CUdeviceptr address, size_t size) {
    IN_CONTEXT;
    memcpy(host, (void *)address, size);
    return 0;
}

static CUresult copy(void *target, const void *source, size_t size, double speed, int corrupts) {
    memcpy(target, source, size);
    ((char *)target)[size / 2] ^= corrupts;
    milliseconds += size / speed / 1e6;
    return 0;
}

CUresult cuMemcpyDtoHAsync(void *host, CUdeviceptr address, size_t size, CUstream stream) {
    IN_CONTEXT;
    return copy(host, (void *)address, size, number(52, "%d.host_speed", current), number(0, "%d.corrupt_copy", current));
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr address, const void *host, size_t size, CUstream stream) {
    IN_CONTEXT;
    return copy((void *)address, host, size, number(55, "%d.host_speed", current), 0);
}

CUresult cuDeviceCanAccessPeer(int *out, CUdevice device, CUdevice peer) { *out = !number(0, "no_peers"); return 0; }

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned int flags) {
    IN_CONTEXT;
    if (peers[current][gpu_of(peer)]) return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    peers[current][gpu_of(peer)] = 1;
    return 0;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr target, CUcontext to, CUdeviceptr source, CUcontext from, size_t size, CUstream stream) {
    IN_CONTEXT;
    int speed = MIN(number(370, "%d.peer_speed", gpu_of(to)), number(370, "%d.peer_speed", gpu_of(from)));
    /* Without peer access, the copy goes through the host and says nothing. */
    if (!peers[gpu_of(from)][gpu_of(to)]) speed = 9;
    return copy((void *)target, (void *)source, size, speed, number(0, "%d.corrupt_peer", gpu_of(from)));
}

CUresult cuEventCreate(CUevent *out, unsigned int flags) { IN_CONTEXT; *out = malloc(sizeof(double)); return 0; }
CUresult cuEventRecord(CUevent event, CUstream stream) { *(double *)event = milliseconds; return 0; }
CUresult cuEventSynchronize(CUevent event) { IN_CONTEXT; return 0; }
CUresult cuEventElapsedTime(float *out, CUevent start, CUevent end) { *out = *(double *)end - *(double *)start; return 0; }

CUresult cuModuleLoadData(CUmodule *out, const void *image) { IN_CONTEXT; *out = (CUmodule)strdup(image); return 0; }

CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
    char entry[64];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    *out = (CUfunction)(long)*name;
    return strstr((char *)module, entry) ? 0 : CUDA_ERROR_NOT_FOUND;
}

static uint32_t computed(uint32_t value) {
    float sum = 0;
    for (int round = 0; round < 256; round++) {
        value = value * 1664525 + 1013904223;
        sum += (float)(value & 255) * (value >> 24);
    }
    return value ^ (uint32_t)sum;
}

/* It does in C what the kernel of that name does. test_kernels.py runs the PTX itself. */
CUresult cuLaunchKernel(CUfunction kernel, unsigned int blocks, unsigned int blocks_y, unsigned int blocks_z,
                        unsigned int threads, unsigned int threads_y, unsigned int threads_z,
                        unsigned int shared, CUstream stream, void **arguments, void **extra) {
    IN_CONTEXT;
    uint32_t *memory = *(uint32_t **)arguments[0];
    if (number(0, "%d.runs_nothing", current)) return 0;
    if ((long)kernel == 'c') {
        for (size_t at = 0; at < blocks * threads; at++) memory[at] = at < threads ? computed(at) : memory[at - threads];
        memory[777] ^= number(0, "%d.corrupt_result", current);
        return 0;
    }
    uint64_t words = *(uint64_t *)arguments[1];
    uint32_t key = *(uint32_t *)arguments[2];
    for (uint64_t at = 0; at < words; at++) {
        uint32_t word = (at * 0x9E3779B1 + (at >> 32)) ^ key;
        if ((long)kernel == 'f') memory[at] = word;
        else if (memory[at] != word) ++**(uint64_t **)arguments[3];
    }
    /* A cell that is stuck at 1. */
    if ((long)kernel == 'f') memory[words / 3] |= number(0, "%d.stuck_bit", current);
    return 0;
}

/* NVIDIA's bindings find each function by its name without a version. */
CUresult cuGetProcAddress(const char *name, void **out, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status) {
#define OFFER(function) if (!strcmp(name, #function)) *out = function;
    *out = !strcmp(name, "cuDeviceGetUuid") && version >= 11040 ? cuDeviceGetUuid_v2 : NULL;
    OFFER(cuGetProcAddress) OFFER(cuInit) OFFER(cuDeviceGetCount) OFFER(cuDeviceGet) OFFER(cuDeviceGetAttribute)
    OFFER(cuDevicePrimaryCtxRetain) OFFER(cuCtxSetCurrent) OFFER(cuCtxSynchronize) OFFER(cuMemGetInfo)
    OFFER(cuMemAlloc) OFFER(cuMemHostAlloc) OFFER(cuMemsetD32) OFFER(cuMemcpyDtoH) OFFER(cuMemcpyDtoHAsync)
    OFFER(cuMemcpyHtoDAsync) OFFER(cuDeviceCanAccessPeer) OFFER(cuCtxEnablePeerAccess) OFFER(cuMemcpyPeerAsync)
    OFFER(cuEventCreate) OFFER(cuEventRecord) OFFER(cuEventSynchronize) OFFER(cuEventElapsedTime)
    OFFER(cuModuleLoadData) OFFER(cuModuleGetFunction) OFFER(cuLaunchKernel)
    if (status) *status = *out ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return 0;
}
