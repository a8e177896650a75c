// Runs one compiled kernel without TVM's runtime, so that it can be linked for another processor.
// Each tensor comes on stdin as int64s (type code, bits, rank, sizes) and then its bytes. The last goes to stdout.
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>

typedef struct {
  void* barrier;
  int32_t tasks;
} LoopShape;
typedef int (*LoopBody)(int task, LoopShape* shape, void* closure);

extern int (*__TVMBackendParallelLaunch)(LoopBody body, void* closure, int tasks);
int __tvm_ffi_kernel(void* handle, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result);

static int RunAlone(LoopBody body, void* closure, int tasks) { return body(0, &(LoopShape){NULL, 1}, closure); }

int main(void) {
  static DLTensor tensors[8];
  static TVMFFIAny arguments[8], result;
  static int64_t shapes[8][8];
  int count = 0;
  size_t bytes = 0;
  for (int64_t header[3]; fread(header, sizeof header, 1, stdin) == 1; ++count) {
    fread(shapes[count], sizeof(int64_t), header[2], stdin);
    bytes = header[1] / 8;
    for (int axis = 0; axis < header[2]; ++axis) bytes *= shapes[count][axis];
    void* data = aligned_alloc(64, bytes);
    fread(data, 1, bytes, stdin);
    tensors[count] = (DLTensor){data, {kDLCPU, 0}, header[2], {header[0], header[1], 1}, shapes[count]};
    arguments[count] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[count]};
  }
  __TVMBackendParallelLaunch = RunAlone;
  if (__tvm_ffi_kernel(NULL, arguments, count, &result) != 0) return 1;
  fwrite(tensors[count - 1].data, 1, bytes, stdout);
  return 0;
}
