// Errors in work that has already been queued. As on a GPU, the first one sticks, and later calls return it.
#pragma once
#include <cuda_runtime_api.h>

#include <string>

namespace cudasim {

__attribute__((format(printf, 1, 2))) std::string format(const char* pattern, ...);

void report_fault(cudaError_t error, const std::string& message);
cudaError_t fault();

// For an error that a call returns at once. It says why, which the code alone does not.
cudaError_t refuse(cudaError_t error, const std::string& message);

}  // namespace cudasim
