// Modules and launches. A simulated "cubin" is CUDA source, and each kernel is compiled when it is first asked for.
// The driver's error codes have the same numbers as the runtime's.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>

#include "blocks.h"
#include "capture.h"
#include "memory.h"
#include "settings.h"

struct CUmod_st {
  std::string source;
};

// Never deleted, because the log points to its name.
struct CUfunc_st {
  std::string name;
  const cudasim::Kernel* kernel;
  unsigned static_shared_bytes, max_dynamic_shared_bytes;
};

namespace cudasim {
namespace {

constexpr char kImagePattern[] = "cudasim sm_%d";  // bindings.py writes this line before the source

CUresult refuse_driver(cudaError_t error, const std::string& message) { return CUresult(refuse(error, message)); }

std::vector<const void*> pointers_of(const Launch& launch) {
  std::vector<const void*> pointers;
  for (size_t n = 0; n < launch.arguments.size(); n++) {
    if (launch.kernel->parameters[n].is_pointer && launch.arguments[n]) pointers.push_back((void*)launch.arguments[n]);
  }
  return pointers;
}

void run_checked(const Launch& launch, Call& executed) {
  std::vector<const void*> pointers = pointers_of(launch);
  for (const void* pointer : pointers) {
    if (Space space = space_of(pointer, 0); space == Space::kPageable || space == Space::kInvalid) {
      std::string where = describe_address(pointer);
      return report_fault(cudaErrorIllegalAddress, format("%s is passed a pointer %s", launch.name, where.c_str()));
    }
  }
  run_grid(launch, executed);
  for (const void* pointer : pointers) {
    if (!are_margins_intact(pointer)) {
      return report_fault(cudaErrorIllegalAddress, format("%s wrote out of bounds in global memory", launch.name));
    }
  }
}

// Null if the launch is possible.
const char* launch_problem(const CUlaunchConfig& config, const CUfunc_st& function, uint64_t threads) {
  if (!config.gridDimX || !config.gridDimY || !config.gridDimZ || !threads) return "is empty";
  if (config.gridDimX > INT32_MAX || config.gridDimY > 65535 || config.gridDimZ > 65535) return "has too large a grid";
  if (threads > function.kernel->max_threads || config.blockDimZ > 64) return "has too many threads";
  if (config.sharedMemBytes > function.max_dynamic_shared_bytes) return "has more shared memory than it opted in to";
  if (config.numAttrs) return "has attributes, which are not modelled";
  return nullptr;
}

}  // namespace

extern "C" {

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = cudaGetErrorName(cudaError_t(error));
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (auto error = forbid_in_capture(__func__)) return CUresult(error);
  log_call({.api = __func__});
  int built_for;
  if (sscanf((const char*)image, kImagePattern, &built_for) != 1) {
    return refuse_driver(cudaErrorInvalidKernelImage, "this library was not compiled on the simulator");
  }
  if (built_for / 10 != settings.capability / 10 || built_for > settings.capability) {
    return refuse_driver(cudaErrorInvalidKernelImage, format("code for sm_%d does not run on this GPU", built_for));
  }
  *module = new CUmod_st{strchr((const char*)image, '\n') + 1};
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  delete module;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const char* path = settings.compile(module->source.c_str(), name);
  void* object = path ? dlopen(path, RTLD_NOW) : nullptr;
  if (!object) return refuse_driver(cudaErrorInvalidKernelImage, path ? dlerror() : format("%s did not compile", name));
  auto* kernel = (const Kernel*)dlsym(object, "cudasim_kernel");
  unsigned shared_bytes = 0;
  for (const unsigned* bytes = kernel->shared_arrays; *bytes; bytes++) shared_bytes += *bytes;
  if (shared_bytes > kDefaultSharedBytes) {
    return refuse_driver(cudaErrorInvalidKernelImage, format("%s has over 48 KiB of static shared memory", name));
  }
  *function = new CUfunc_st{name, kernel, shared_bytes, kDefaultSharedBytes - shared_bytes};
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    return refuse_driver(cudaErrorNotSupported, format("function attribute %d is not modelled", attribute));
  }
  if (value < 0 || function->static_shared_bytes + value > settings.shared_bytes) {
    return refuse_driver(cudaErrorInvalidValue, function->name + " asks for more shared memory than this GPU has");
  }
  function->max_dynamic_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  Index grid{config->gridDimX, config->gridDimY, config->gridDimZ};
  Index block{config->blockDimX, config->blockDimY, config->blockDimZ};
  int64_t threads = int64_t{block.x} * block.y * block.z;
  if (const char* problem = launch_problem(*config, *function, threads)) {
    return refuse_driver(cudaErrorInvalidValue, format("a launch of %s %s", function->name.c_str(), problem));
  }
  Launch launch{function->kernel, function->name.c_str(), grid, block, config->sharedMemBytes};
  for (const Parameter* parameter = launch.kernel->parameters; parameter->bytes; parameter++) {
    memcpy(&launch.arguments.emplace_back(), *arguments++, parameter->bytes);
  }
  Call call{.api = __func__,
            .kernel = launch.name,
            .grid = {grid.x, grid.y, grid.z},
            .threads = threads,
            .shared_bytes = function->static_shared_bytes + config->sharedMemBytes};
  auto run = [launch = std::move(launch)](Call& executed) { run_checked(launch, executed); };
  return CUresult(submit(config->hStream, {call, std::move(run), true}));
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** extra) {
  CUlaunchConfig config{grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream};
  return cuLaunchKernelEx(&config, function, arguments, extra);
}

// This is how `cuda.bindings.driver` finds the functions above.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult* status) {
  static void* library = dlopen("libcudart.so.13", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(library, name);
  if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

// TVM's runtime links to this, so it must exist.
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
                                const cuuint64_t*, const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return refuse_driver(cudaErrorNotSupported, "tensor maps are not modelled");
}

}  // extern "C"
}  // namespace cudasim
