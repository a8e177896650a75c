// Graphs replay their nodes with the arguments and addresses that were captured.
#include "capture.h"
#include "faults.h"

// Never deleted, so that a destroyed one is recognized.
struct CUgraphExec_st {
  std::vector<cudasim::Work> nodes;
  bool is_destroyed;
};

namespace cudasim {
namespace {

cudaError_t check_graph(cudaGraphExec_t graph) {
  return graph && !graph->is_destroyed ? cudaSuccess : refuse(cudaErrorInvalidValue, "a destroyed graph is used");
}

}  // namespace

extern "C" {

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  if (!graph) return refuse(cudaErrorInvalidValue, "there is no graph to instantiate");
  log_call({.api = __func__});
  *executable = new CUgraphExec_st{graph->nodes};
  for (Work& node : (*executable)->nodes) node.call.in_graph = true;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  StreamLock lock(stream_mutex);
  if (auto error = check_graph(graph)) return error;
  log_call({.api = __func__});
  *graph = {.is_destroyed = true};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) {
  StreamLock lock(stream_mutex);
  Stream& stream = stream_of(handle);
  if (auto error = check_graph(graph)) return error;
  if (auto error = check_usable(stream)) return error;
  if (stream.capture) return invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported, __func__);
  log_call({.api = __func__, .stream = int64_t(handle)});
  for (const Work& node : graph->nodes) start(stream, node);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace cudasim
