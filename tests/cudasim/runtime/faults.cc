#include "faults.h"

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <mutex>
#include <utility>

namespace cudasim {
namespace {

std::mutex fault_mutex;
std::atomic<cudaError_t> first_fault;
char fault_message[1024];
thread_local cudaError_t last_refusal;

}  // namespace

std::string format(const char* pattern, ...) {
  char text[1024];
  va_list values;
  va_start(values, pattern);
  vsnprintf(text, sizeof text, pattern, values);
  va_end(values);
  return text;
}

void report_fault(cudaError_t error, const std::string& message) {
  std::lock_guard lock(fault_mutex);
  if (first_fault) return;
  fprintf(stderr, "cudasim: %s\n", message.c_str());
  snprintf(fault_message, sizeof fault_message, "%s", message.c_str());
  first_fault = error;
}

cudaError_t fault() { return first_fault; }

cudaError_t refuse(cudaError_t error, const std::string& message) {
  fprintf(stderr, "cudasim: %s\n", message.c_str());
  return last_refusal = error;
}

extern "C" {

const char* cudasim_take_fault() { return first_fault.exchange(cudaSuccess) ? fault_message : nullptr; }

cudaError_t cudaPeekAtLastError() { return fault() ? fault() : last_refusal; }
cudaError_t cudaGetLastError() { return fault() ? fault() : std::exchange(last_refusal, cudaSuccess); }

const char* cudaGetErrorName(cudaError_t error) {
#define CUDASIM_NAME(name) \
  case name:               \
    return #name
  switch (error) {
    CUDASIM_NAME(cudaSuccess);
    CUDASIM_NAME(cudaErrorInvalidValue);
    CUDASIM_NAME(cudaErrorMemoryAllocation);
    CUDASIM_NAME(cudaErrorInvalidDevice);
    CUDASIM_NAME(cudaErrorInvalidKernelImage);
    CUDASIM_NAME(cudaErrorInvalidResourceHandle);
    CUDASIM_NAME(cudaErrorIllegalState);
    CUDASIM_NAME(cudaErrorNotReady);
    CUDASIM_NAME(cudaErrorIllegalAddress);
    CUDASIM_NAME(cudaErrorIllegalInstruction);
    CUDASIM_NAME(cudaErrorMisalignedAddress);
    CUDASIM_NAME(cudaErrorLaunchFailure);
    CUDASIM_NAME(cudaErrorNotSupported);
    CUDASIM_NAME(cudaErrorStreamCaptureUnsupported);
    CUDASIM_NAME(cudaErrorStreamCaptureInvalidated);
    CUDASIM_NAME(cudaErrorStreamCaptureUnjoined);
    CUDASIM_NAME(cudaErrorStreamCaptureIsolation);
    CUDASIM_NAME(cudaErrorStreamCaptureImplicit);
    CUDASIM_NAME(cudaErrorCapturedEvent);
    default:
      return "cudaErrorUnknown";
  }
}

const char* cudaGetErrorString(cudaError_t error) {
  return error && error == fault() ? fault_message : cudaGetErrorName(error);
}

}  // extern "C"
}  // namespace cudasim
