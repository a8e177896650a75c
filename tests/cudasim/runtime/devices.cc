// The devices, and what they say about themselves.
#include "devices.h"

#include <cuda.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "faults.h"
#include "log.h"
#include "settings.h"

namespace cudasim {
namespace {

constexpr char kDeviceName[] = "Simulated GPU";

// The variable is read late, because Ray sets it in a worker that is already running.
int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return settings.devices;
  return *visible ? std::min(settings.devices, 1 + std::count(visible, visible + strlen(visible), ',')) : 0;
}

cudaError_t check_device(int device) {
  if (device >= 0 && device < device_count()) return cudaSuccess;
  return refuse(cudaErrorInvalidDevice, format("there is no device %d", device));
}

}  // namespace

extern "C" {

Settings cudasim_settings;

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (auto error = check_device(device)) return error;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (auto error = check_device(device)) return error;
  cudaDeviceProp& p = *properties = {};
  snprintf(p.name, sizeof p.name, "%s", kDeviceName);
  p.major = settings.capability / 10;
  p.minor = settings.capability % 10;
  p.totalGlobalMem = settings.memory_bytes;
  p.multiProcessorCount = settings.multiprocessors;
  p.sharedMemPerBlock = kDefaultSharedBytes;
  p.sharedMemPerBlockOptin = settings.shared_bytes;
  p.reservedSharedMemPerBlock = 1024;
  p.sharedMemPerMultiprocessor = p.sharedMemPerBlockOptin + p.reservedSharedMemPerBlock;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = kMaxThreads;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.l2CacheSize = 50 << 20;
  p.memoryBusWidth = 5120;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp p;
  if (auto error = cudaGetDeviceProperties(&p, device)) return error;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = p.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = p.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = p.multiProcessorCount; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = p.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = p.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = p.sharedMemPerMultiprocessor; break;
    case cudaDevAttrMaxRegistersPerBlock: *value = p.regsPerBlock; break;
    case cudaDevAttrWarpSize: *value = p.warpSize; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = p.maxThreadsPerBlock; break;
    case cudaDevAttrMaxBlockDimX: *value = p.maxThreadsDim[0]; break;
    case cudaDevAttrMaxBlockDimY: *value = p.maxThreadsDim[1]; break;
    case cudaDevAttrMaxBlockDimZ: *value = p.maxThreadsDim[2]; break;
    case cudaDevAttrL2CacheSize: *value = p.l2CacheSize; break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = p.memoryBusWidth; break;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: *value = 2'000'000; break;  // in kHz; time is not modelled
    default: return refuse(cudaErrorNotSupported, format("device attribute %d is not modelled", attribute));
  }
  return cudaSuccess;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  snprintf(name, length, "%s", kDeviceName);
  return CUresult(check_device(device));
}

cudaError_t cudaProfilerStart() {
  log_call({.api = __func__});
  return cudaSuccess;
}

cudaError_t cudaProfilerStop() {
  log_call({.api = __func__});
  return cudaSuccess;
}

}  // extern "C"
}  // namespace cudasim
