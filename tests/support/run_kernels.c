// Runs a library's kernels without TVM's runtime, so that it can be built for another processor.
// A call comes on stdin as a name of 64 bytes and a count of tensors. Each tensor is int64s (type code, bits, rank,
// bytes that are sent, sizes), and then those bytes. After the call, the same bytes of each go to stdout.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>

enum { kMostTensors = 24 };

typedef struct {
  void* barrier;
  int32_t tasks;
} LoopShape;
typedef int (*LoopBody)(int task, LoopShape* shape, void* closure);

static int RunAlone(LoopBody body, void* closure, int tasks) { return body(0, &(LoopShape){NULL, 1}, closure); }

int main(int argc, char** argv) {
  void* library = dlopen(argv[1], RTLD_LAZY);
  if (!library) return fputs(dlerror(), stderr), 1;
  *(void**)dlsym(library, "__TVMBackendParallelLaunch") = RunAlone;
  char name[64];
  for (int64_t count; fread(name, sizeof name, 1, stdin) && fread(&count, sizeof count, 1, stdin);) {
    DLTensor tensors[kMostTensors];
    TVMFFIAny arguments[kMostTensors], result = {0};
    int64_t headers[kMostTensors][4], shapes[kMostTensors][8];
    for (int n = 0; n < count; ++n) {
      int64_t* header = headers[n];
      fread(header, sizeof headers[n], 1, stdin);
      fread(shapes[n], sizeof(int64_t), header[2], stdin);
      size_t bytes = header[1] / 8;
      for (int axis = 0; axis < header[2]; ++axis) bytes *= shapes[n][axis];
      void* data = aligned_alloc(64, bytes);
      fread(data, 1, header[3], stdin);
      tensors[n] = (DLTensor){data, {kDLCPU, 0}, header[2], {header[0], header[1], 1}, shapes[n]};
      arguments[n] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[n]};
    }
    if (((TVMFFISafeCallType)dlsym(library, name))(NULL, arguments, count, &result) != 0) return 1;
    for (int n = 0; n < count; ++n) {
      fwrite(tensors[n].data, 1, headers[n][3], stdout);
      free(tensors[n].data);
    }
  }
  return 0;
}
