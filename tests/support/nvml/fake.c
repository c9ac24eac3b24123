/* A fake libnvidia-ml, compiled against NVIDIA's nvml.h, so its structs and prototypes are theirs.
 *
 * $FAKE_NVML names a host root. On every call the library reads "key=value" lines from
 * nvml/settings there, so a test changes it while it is loaded. See machine.py for the keys.
 */
#include "settings.h"

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#define MIB (1024ULL * 1024)
#define TRY(call) do { nvmlReturn_t code = (call); if (code) return code; } while (0)
#define ENTER(device) TRY(enter(__func__, gpu_of(device)))
#define NOT_IN_MIG_MODE(device) if (number(0, "%d.mig", gpu_of(device))) return NVML_ERROR_NOT_SUPPORTED
#define CONSTANT(name, value) \
    nvmlReturn_t name(nvmlDevice_t device, unsigned int *out) { ENTER(device); *out = (value); return 0; }
#define TEXT(name, value) \
    nvmlReturn_t name(nvmlDevice_t device, char *out, unsigned int size) { \
        ENTER(device); snprintf(out, size, "%s", value); return 0; }

struct nvmlGpmSample_st { double time; int instance; };
struct nvmlEventSet_st { long offset; unsigned long long wanted[64]; };

static int sessions, gpus_at_init, control = -1;

/* A handle is 1 + the GPU's index, plus 256 for each step into its MIG instances. */
static nvmlDevice_t handle_of(int gpu, int instance) { return (nvmlDevice_t)(1L + gpu + 256 * instance); }
static int gpu_of(nvmlDevice_t device) { return (long)device % 256 - 1; }
static int instance_of(nvmlDevice_t device) { return (long)device / 256; }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

__attribute__((constructor)) static void loaded(void) { record("load"); }

static nvmlReturn_t enter(const char *function, int gpu) {
    return sessions ? obey(function, gpu) : NVML_ERROR_UNINITIALIZED;
}

nvmlReturn_t nvmlInitWithFlags(unsigned int flags) {
    char module[64];
    TRY(obey(__func__, NO_GPU));
    if (read_file("sys/module/nvidia/version", 0, module, sizeof module) <= 0 && !number(0, "wsl")) {
        record("modprobe"); /* The real library would now load the module. */
        return NVML_ERROR_DRIVER_NOT_LOADED;
    }
    if (*module && strcmp(module, VERSION "\n")) return NVML_ERROR_LIB_RM_VERSION_MISMATCH;
    if (!sessions++) flock(control = open_file("dev/nvidiactl", O_RDONLY | O_CREAT), LOCK_SH);
    gpus_at_init = number(0, "count");
    record("init");
    return 0;
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlShutdown(void) {
    TRY(enter(__func__, NO_GPU));
    if (!--sessions) close(control);
    record("shutdown");
    return 0;
}

const char *nvmlErrorString(nvmlReturn_t result) { return "Fake Error"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned int size) {
    TRY(enter(__func__, NO_GPU));
    snprintf(out, size, VERSION);
    return 0;
}

nvmlReturn_t nvmlSystemGetNVMLVersion(char *out, unsigned int size) {
    TRY(enter(__func__, NO_GPU));
    snprintf(out, size, "13." VERSION);
    return 0;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned int *count) {
    TRY(enter(__func__, NO_GPU));
    *count = MIN(gpus_at_init, number(0, "count")); /* A session finds no new GPU. */
    return 0;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *device) {
    TRY(enter(__func__, index));
    *device = handle_of(index, 0);
    return index < number(0, "count") ? 0 : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *out, unsigned int size) {
    ENTER(device);
    const char *uuid = text("%d.uuid", gpu_of(device));
    if (instance_of(device)) snprintf(out, size, "MIG-%.34s%02d", uuid + 4, instance_of(device));
    else snprintf(out, size, "%s", uuid);
    return 0;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *out, unsigned int size) {
    ENTER(device);
    snprintf(out, size, "%s%s", text("model"), instance_of(device) ? " MIG 1g.10gb" : "");
    return 0;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    ENTER(device);
    *pci = (nvmlPciInfo_t){.bus = number(0, "%d.bus", gpu_of(device)), .pciDeviceId = 0x233010DE};
    pci->domain = number(0, "%d.domain", gpu_of(device));
    snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, pci->domain, pci->bus, 0);
    return 0;
}

/* The setting is "pid:MiB:percent" for each process, with a blank after it. */
static unsigned int processes(nvmlDevice_t device, unsigned int found[8][3]) {
    const char *rest = text("%d.processes", gpu_of(device));
    unsigned int count = 0;
    for (int used; count < 8; rest += used, count++)
        if (sscanf(rest, "%u:%u:%u%n", found[count], found[count] + 1, found[count] + 2, &used) < 3) break;
    return count;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(
    nvmlDevice_t device, unsigned int *count, nvmlProcessInfo_t *out) {
    ENTER(device);
    unsigned int found[8][3], room = *count;
    if ((*count = processes(device, found)) > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned int i = 0; i < *count; i++)
        out[i] = (nvmlProcessInfo_t){.pid = found[i][0], .usedGpuMemory = found[i][1] * MIB};
    return 0;
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(
    nvmlDevice_t device, nvmlProcessUtilizationSample_t *out, unsigned int *count, unsigned long long since) {
    ENTER(device);
    NOT_IN_MIG_MODE(device);
    unsigned int found[8][3], room = out ? *count : 0;
    if (!(*count = processes(device, found))) return NVML_ERROR_NOT_FOUND;
    if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned int i = 0; i < *count; i++)
        out[i] = (nvmlProcessUtilizationSample_t){.pid = found[i][0], .timeStamp = now() * 1e6, .smUtil = found[i][2]};
    return 0;
}

CONSTANT(nvmlDeviceGetMinorNumber, number(0, "%d.minor", gpu_of(device)))
CONSTANT(nvmlDeviceGetPowerUsage, 71500 + gpu_of(device))
CONSTANT(nvmlDeviceGetPowerManagementLimit, 700500)
CONSTANT(nvmlDeviceGetPowerManagementDefaultLimit, 690500)
CONSTANT(nvmlDeviceGetEnforcedPowerLimit, 650500)
CONSTANT(nvmlDeviceGetPcieReplayCounter, number(3, "%d.replays", gpu_of(device)))
CONSTANT(nvmlDeviceGetCurrPcieLinkGeneration, number(5, "%d.generation", gpu_of(device)))
CONSTANT(nvmlDeviceGetCurrPcieLinkWidth, number(16, "%d.width", gpu_of(device)))
CONSTANT(nvmlDeviceGetMaxPcieLinkGeneration, number(5, "%d.max_generation", gpu_of(device)))
CONSTANT(nvmlDeviceGetMaxPcieLinkWidth, number(16, "%d.max_width", gpu_of(device)))
CONSTANT(nvmlDeviceGetFanSpeed, 35)
CONSTANT(nvmlDeviceGetMaxMigDeviceCount, 7)
CONSTANT(nvmlDeviceGetGpuInstanceId, 6 + instance_of(device))
CONSTANT(nvmlDeviceIsMigDeviceHandle, instance_of(device) > 0)
TEXT(nvmlDeviceGetSerial, text("%d.serial", gpu_of(device)))
TEXT(nvmlDeviceGetVbiosVersion, "96.00.74.00.01")
TEXT(nvmlDeviceGetInforomImageVersion, "G520.0200.00.05")

nvmlReturn_t nvmlDeviceGetInforomVersion(
    nvmlDevice_t device, nvmlInforomObject_t object, char *out, unsigned int size) {
    ENTER(device);
    snprintf(out, size, "%d.1", object);
    return 0;
}

nvmlReturn_t nvmlDeviceGetBrand(nvmlDevice_t device, nvmlBrandType_t *brand) {
    ENTER(device);
    *brand = NVML_BRAND_NVIDIA;
    return 0;
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *mode) {
    ENTER(device);
    *mode = number(NVML_COMPUTEMODE_DEFAULT, "%d.compute_mode", gpu_of(device));
    return 0;
}

nvmlReturn_t nvmlDeviceGetPersistenceMode(nvmlDevice_t device, nvmlEnableState_t *mode) {
    ENTER(device);
    *mode = number(NVML_FEATURE_ENABLED, "%d.persistence", gpu_of(device));
    return 0;
}

nvmlReturn_t nvmlDeviceGetPowerManagementLimitConstraints(nvmlDevice_t device, unsigned int *min, unsigned int *max) {
    ENTER(device);
    *min = 200500, *max = 710500;
    return 0;
}

nvmlReturn_t nvmlDeviceGetRowRemapperHistogram(nvmlDevice_t device, nvmlRowRemapperHistogramValues_t *banks) {
    ENTER(device);
    *banks = (nvmlRowRemapperHistogramValues_t){.max = 2549, .high = 5, .partial = 3, .low = 2};
    banks->none = number(0, "%d.full_banks", gpu_of(device));
    return 0;
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned int *out) {
    ENTER(device);
    *out = type == NVML_CLOCK_SM ? 1980 : type == NVML_CLOCK_MEM ? 2619 : type == NVML_CLOCK_VIDEO ? 1755 : 1975;
    return 0;
}

nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned int *out) {
    ENTER(device);
    *out = type == NVML_CLOCK_SM ? 2100 : type == NVML_CLOCK_MEM ? 2700 : type == NVML_CLOCK_VIDEO ? 1800 : 2095;
    return 0;
}

nvmlReturn_t nvmlDeviceGetApplicationsClock(nvmlDevice_t device, nvmlClockType_t type, unsigned int *out) {
    ENTER(device);
    *out = type == NVML_CLOCK_GRAPHICS ? 1900 : type == NVML_CLOCK_MEM ? 2600 : 1895;
    return 0;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long *out) {
    ENTER(device);
    *out = number(0, "%d.clock_events", gpu_of(device));
    return 0;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long *out) {
    ENTER(device);
    *out = number(0, "%d.clock_events", gpu_of(device));
    return 0;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned int *out) {
    ENTER(device);
    *out = number(40 + gpu_of(device), "%d.temperature", gpu_of(device));
    return 0;
}

nvmlReturn_t nvmlDeviceGetTemperatureThreshold(
    nvmlDevice_t device, nvmlTemperatureThresholds_t which, unsigned int *out) {
    ENTER(device);
    *out = which == NVML_TEMPERATURE_THRESHOLD_SHUTDOWN ? 92 : which == NVML_TEMPERATURE_THRESHOLD_SLOWDOWN ? 89
        : which == NVML_TEMPERATURE_THRESHOLD_MEM_MAX ? 95 : 87;
    return 0;
}

nvmlReturn_t nvmlDeviceGetPerformanceState(nvmlDevice_t device, nvmlPstates_t *state) {
    ENTER(device);
    *state = NVML_PSTATE_2;
    return 0;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
    ENTER(device);
    NOT_IN_MIG_MODE(device);
    *rates = (nvmlUtilization_t){.gpu = 91, .memory = 54};
    return 0;
}

nvmlReturn_t nvmlDeviceGetEncoderUtilization(nvmlDevice_t device, unsigned int *out, unsigned int *period) {
    ENTER(device);
    NOT_IN_MIG_MODE(device);
    *out = 6, *period = 200000;
    return 0;
}

nvmlReturn_t nvmlDeviceGetDecoderUtilization(nvmlDevice_t device, unsigned int *out, unsigned int *period) {
    ENTER(device);
    NOT_IN_MIG_MODE(device);
    *out = 7, *period = 200000;
    return 0;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    ENTER(device);
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    int instance = instance_of(device);
    memory->total = (instance ? 9984 : 81559) * MIB;
    memory->reserved = (instance ? 0 : 559) * MIB;
    memory->used = number(instance ? 100 * instance : 20250, "%d.used_mib", gpu_of(device)) * MIB;
    memory->free = memory->total - memory->reserved - memory->used;
    return 0;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    ENTER(device);
    *memory = (nvmlMemory_t){.total = 81559 * MIB, .used = 20809 * MIB, .free = 60750 * MIB};
    return 0;
}

nvmlReturn_t nvmlDeviceGetBAR1MemoryInfo(nvmlDevice_t device, nvmlBAR1Memory_t *memory) {
    ENTER(device);
    memory->bar1Total = (instance_of(device) ? 16384 : 131072) * MIB;
    memory->bar1Used = (2 + instance_of(device)) * MIB;
    memory->bar1Free = memory->bar1Total - memory->bar1Used;
    return 0;
}

nvmlReturn_t nvmlDeviceGetGridLicensableFeatures_v4(nvmlDevice_t device, nvmlGridLicensableFeatures_t *out) {
    ENTER(device);
    int licensed = number(0, "licensed");
    *out = (nvmlGridLicensableFeatures_t){.isGridLicenseSupported = licensed, .licensableFeaturesCount = licensed};
    out->gridLicensableFeatures[0].featureCode = NVML_GRID_LICENSE_FEATURE_CODE_VGPU;
    out->gridLicensableFeatures[0].featureState = licensed;
    return 0;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *out) {
    ENTER(device);
    if (out->version != nvmlGpuFabricInfo_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    nvmlGpuFabricInfo_v2_t *fabric = (nvmlGpuFabricInfo_v2_t *)out;
    fabric->state = number(NVML_GPU_FABRIC_STATE_COMPLETED, "fabric_state");
    fabric->status = number(0, "fabric_status");
    fabric->healthMask = number(0xAA, "fabric_health"); /* Each of four states is false. */
    return 0;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t device, nvmlGpuFabricInfo_t *fabric) {
    ENTER(device);
    fabric->state = number(NVML_GPU_FABRIC_STATE_COMPLETED, "fabric_state");
    fabric->status = number(0, "fabric_status");
    return 0;
}

nvmlReturn_t nvmlDeviceGetSramEccErrorStatus(nvmlDevice_t device, nvmlEccSramErrorStatus_t *status) {
    ENTER(device);
    if (status->version != nvmlEccSramErrorStatus_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    status->bThresholdExceeded = number(0, "%d.sram_exceeded", gpu_of(device));
    return 0;
}

nvmlReturn_t nvmlDeviceGetUnrepairableMemoryFlag_v1(nvmlDevice_t device, nvmlUnrepairableMemoryStatus_v1_t *status) {
    ENTER(device);
    status->bUnrepairableMemory = number(0, "%d.unrepairable", gpu_of(device));
    return 0;
}

/* The settings are bit masks. A GPU in MIG mode has its links down. */
static long long link_state(int gpu, unsigned int link) {
    unsigned int links = number(18, "%d.links", gpu);
    if (link >= links) return links ? -NVML_ERROR_INVALID_ARGUMENT : -NVML_ERROR_NOT_SUPPORTED;
    if (number(0, "%d.mig", gpu) || number(0, "%d.links_down", gpu) >> link & 1) return NVML_NVLINK_STATE_INACTIVE;
    return number(0, "%d.links_asleep", gpu) >> link & 1 ? NVML_NVLINK_STATE_SLEEP : NVML_NVLINK_STATE_ACTIVE;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned int link, nvmlEnableState_t *is_active) {
    ENTER(device);
    long long state = link_state(gpu_of(device), link);
    *is_active = state == NVML_NVLINK_STATE_ACTIVE;
    return state < 0 ? -state : 0;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned int *current, unsigned int *pending) {
    ENTER(device);
    *current = *pending = number(0, "%d.mig", gpu_of(device)) > 0;
    return 0;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned int index, nvmlDevice_t *out) {
    ENTER(device);
    *out = handle_of(gpu_of(device), index + 1);
    return index < number(0, "%d.mig", gpu_of(device)) ? 0 : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t device, unsigned long long *out) {
    ENTER(device);
    *out = now() * 71500;
    return 0;
}

static long long usual_value(unsigned int field) {
    switch (field) {
    case NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION: return now() * 71500;
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX:
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX: return now() * 2e6;
    case NVML_FI_DEV_MEMORY_TEMP: return 47;
    case NVML_FI_DEV_POWER_INSTANT: return 72250;
    case NVML_FI_DEV_ECC_DBE_VOL_TOTAL:
    case NVML_FI_DEV_RETIRED_SBE ... NVML_FI_DEV_RETIRED_PENDING:
    case NVML_FI_DEV_REMAPPED_PENDING:
    case NVML_FI_DEV_REMAPPED_FAILURE:
    case NVML_FI_DEV_GET_GPU_RECOVERY_ACTION: return 0;
    default: return field; /* So a test can tell which one was read. */
    }
}

/* The counters of NVLink 4 and those of NVLink 5. The scope is a link; only the newer ones have a sum. */
static long long link_value(int gpu, unsigned int field, unsigned int scope) {
    unsigned int links = number(18, "%d.links", gpu);
    int is_newer = field >= NVML_FI_DEV_NVLINK_COUNT_XMIT_PACKETS;
    if (!links || is_newer != (number(4, "%d.nvlink", gpu) >= 5)) return -NVML_ERROR_NOT_SUPPORTED;
    if (scope < links) return number(0, "%d.field%d.%u", gpu, field, scope);
    if (scope != UINT_MAX || !is_newer) return -NVML_ERROR_INVALID_ARGUMENT;
    long long sum = 0;
    for (unsigned int link = 0; link < links; link++) sum += MAX(0, link_value(gpu, field, link));
    return sum;
}

static long long value_of(int gpu, unsigned int field, unsigned int scope) {
    switch (field) {
    case NVML_FI_DEV_NVLINK_LINK_COUNT: return number(18, "%d.links", gpu);
    case NVML_FI_DEV_NVLINK_GET_STATE: return link_state(gpu, scope);
    case NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY ... NVML_FI_DEV_NVLINK_ERROR_DL_CRC:
    case NVML_FI_DEV_NVLINK_COUNT_XMIT_PACKETS ... NVML_FI_DEV_NVLINK_COUNT_SYMBOL_BER:
        return link_value(gpu, field, scope);
    default: return usual_value(field);
    }
}

/* A negative setting is the field's own return code. */
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields) {
    ENTER(device);
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        long long usual = value_of(gpu_of(device), field->fieldId, field->scopeId);
        long long value = number(usual, "%d.field%d", gpu_of(device), field->fieldId);
        field->nvmlReturn = value < 0 ? -value : 0;
        field->value.ullVal = value < 0 ? 0xBAD : value;
        /* Driver 545 calls the memory's temperature a double, though it is none. */
        field->valueType = field->fieldId == NVML_FI_DEV_MEMORY_TEMP ? NVML_VALUE_TYPE_DOUBLE
            : value >> 32 ? NVML_VALUE_TYPE_UNSIGNED_LONG_LONG : NVML_VALUE_TYPE_UNSIGNED_INT;
    }
    return 0;
}

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t device, nvmlGpmSupport_t *support) {
    ENTER(device);
    support->isSupportedDevice = number(1, "gpm");
    return support->version == NVML_GPM_SUPPORT_VERSION ? 0 : NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
    *sample = memset(malloc(4096), 1, 4096); /* Large enough for a leak to show. */
    return 0;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
    free(sample);
    return 0;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample) {
    ENTER(device);
    *sample = (struct nvmlGpmSample_st){now(), 0};
    return 0;
}

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t device, unsigned int instance, nvmlGpmSample_t sample) {
    ENTER(device);
    *sample = (struct nvmlGpmSample_st){now(), instance};
    return 0;
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *get) {
    TRY(enter(__func__, NO_GPU));
    if (get->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (get->sample2->time - get->sample1->time <= 0.1) return NVML_ERROR_INVALID_ARGUMENT;
    for (unsigned int i = 0; i < get->numMetrics; i++) {
        get->metrics[i].nvmlReturn = 0;
        get->metrics[i].value = 50 + get->metrics[i].metricId + get->sample2->instance;
    }
    return 0;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long *types) {
    ENTER(device);
    *types = nvmlEventTypeXidCriticalError | nvmlEventTypeGpuUnavailableError | nvmlEventTypeGpuRecoveryAction;
    return 0;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    TRY(enter(__func__, NO_GPU));
    int events = open_file("nvml/events", O_RDONLY | O_CREAT);
    *set = calloc(1, sizeof **set);
    (*set)->offset = lseek(events, 0, SEEK_END); /* Earlier events are not kept. */
    close(events);
    return 0;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
    free(set);
    return 0;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
    unsigned long long supported;
    ENTER(device);
    TRY(nvmlDeviceGetSupportedEventTypes(device, &supported));
    if (types & ~supported || instance_of(device)) return NVML_ERROR_NOT_SUPPORTED;
    set->wanted[gpu_of(device)] |= types;
    return 0;
}

/* Each line of nvml/events is a GPU's index, a type, the data and a GPU instance. */
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned int milliseconds) {
    TRY(enter(__func__, NO_GPU));
    for (double end = now() + milliseconds / 1e3; now() < end;) {
        char line[128];
        int gpu;
        if (read_file("nvml/events", set->offset, line, sizeof line) <= 0) {
            usleep(20000);
            continue;
        }
        set->offset += strcspn(line, "\n") + 1;
        sscanf(line, "%d %llu %llu %u", &gpu, &event->eventType, &event->eventData, &event->gpuInstanceId);
        event->device = handle_of(gpu, 0), event->computeInstanceId = 0xFFFFFFFF;
        if (set->wanted[gpu] & event->eventType) return 0;
    }
    return NVML_ERROR_TIMEOUT;
}
