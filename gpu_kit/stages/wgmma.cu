// Does wgmma give the same bits as a chain of mma.sync? Usage: wgmma bfloat16|float16. It prints one line of JSON.
//
// Both multiply small integers first. Those sums are exact in any order, so a difference there is the probe's mistake.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <type_traits>
#include <vector>

constexpr int kSize = 64;  // of the square result
constexpr int kDepth = 4096;
constexpr int kStep = 16;  // of the depth, in one instruction
constexpr int kChain = 4;  // wgmmas in flight together, as in a pipelined kernel
constexpr int kThreads = 128;
constexpr int kSums = kSize * kSize / kThreads;

// Without swizzling, wgmma reads core matrices of 8 rows by 16 bytes. A step has two for each 8 rows, side by side.
constexpr int kCoreBytes = 128;
struct Offsets {
  uint32_t leading, stride;
};
constexpr Offsets kOffsets = {kCoreBytes, 2 * kCoreBytes};
constexpr Offsets kSwapped = {kOffsets.stride, kOffsets.leading};  // in case the manual was misread

__device__ int place(int row, int k) { return (row / 8 * 2 + k / 8) * 64 + row % 8 * 8 + k % 8; }

__device__ uint64_t descriptor(const void* tile, Offsets offsets) {
  uint64_t address = __cvta_generic_to_shared(tile) & 0x3FFFF;
  return address >> 4 | uint64_t(offsets.leading >> 4) << 16 | uint64_t(offsets.stride >> 4) << 32;
}

#define FOUR(d, n) "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3])
#define ALL(d) FOUR(d, 0), FOUR(d, 4), FOUR(d, 8), FOUR(d, 12), FOUR(d, 16), FOUR(d, 20), FOUR(d, 24), FOUR(d, 28)
#define WGMMA(type, d, a, b)                                                                  \
  asm volatile("{.reg .pred add; setp.ne.b32 add, %34, 0;"                                    \
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                    \
               "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16,"  \
               " %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}," \
               " %32, %33, add, 1, 1, 0, 0;}"                                                 \
               : ALL(d)                                                                       \
               : "l"(a), "l"(b), "r"(1)                                                       \
               : "memory")
#define MMA(type, d, n, a, b)                                                      \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"       \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
               : FOUR(d, n)                                                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Both instructions give a warp 16 rows, and a thread four sums of each 8 columns.
__device__ void store(const float (&sums)[kSums], float* out) {
  int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
#pragma unroll
  for (int n = 0; n < kSums; n++) out[(row + n % 4 / 2 * 8) * kSize + n / 4 * 8 + column + n % 2] = sums[n];
}

// Both a and b are [kSize, kDepth].
template <typename T>
__global__ void with_wgmma(const T* a, const T* b, float* out, Offsets offsets) {
  __shared__ __align__(128) uint16_t tiles[2][kChain][kSize * kStep];
  float sums[kSums] = {};
  for (int first = 0; first < kDepth; first += kChain * kStep) {
    for (int n = threadIdx.x; n < kSize * kChain * kStep; n += kThreads) {
      int row = n / (kChain * kStep), k = n % (kChain * kStep), from = row * kDepth + first + k;
      tiles[0][k / kStep][place(row, k % kStep)] = reinterpret_cast<const uint16_t*>(a)[from];
      tiles[1][k / kStep][place(row, k % kStep)] = reinterpret_cast<const uint16_t*>(b)[from];
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    asm volatile("wgmma.fence.sync.aligned;" : ALL(sums)::"memory");
#pragma unroll
    for (int step = 0; step < kChain; step++) {
      uint64_t left = descriptor(tiles[0][step], offsets), right = descriptor(tiles[1][step], offsets);
      if constexpr (std::is_same_v<T, __half>) {
        WGMMA("f16", sums, left, right);
      } else {
        WGMMA("bf16", sums, left, right);
      }
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : ALL(sums)::"memory");
    __syncthreads();
  }
  store(sums, out);
}

template <typename T>
__global__ void with_mma(const T* a, const T* b, float* out, Offsets) {
  auto pair = [](const T* of, int row, int k) { return *reinterpret_cast<const uint32_t*>(of + row * kDepth + k); };
  int group = threadIdx.x % 32 / 4, row = threadIdx.x / 32 * 16 + group;
  float sums[kSums] = {};
  for (int first = 0; first < kDepth; first += kStep) {
    int k = first + threadIdx.x % 4 * 2;
    uint32_t left[] = {pair(a, row, k), pair(a, row + 8, k), pair(a, row, k + 8), pair(a, row + 8, k + 8)};
#pragma unroll
    for (int band = 0; band < kSize / 8; band++) {
      uint32_t right[] = {pair(b, band * 8 + group, k), pair(b, band * 8 + group, k + 8)};
      if constexpr (std::is_same_v<T, __half>) {
        MMA("f16", sums, 4 * band, left, right);
      } else {
        MMA("bf16", sums, 4 * band, left, right);
      }
    }
  }
  store(sums, out);
}

[[noreturn]] void give_up(const char* cause) {
  printf("{\"verdict\": \"probe is wrong\", \"cause\": \"%s\"}\n", cause);
  exit(0);
}

void checked(cudaError_t status) {
  if (status) give_up(cudaGetErrorName(status));
}

template <typename T>
struct Problem {
  std::vector<T> operands;  // a, and then b
  std::vector<double> exact, magnitude;  // of each sum, and of its terms together

  template <typename Draw>
  explicit Problem(Draw draw) : exact(kSize * kSize), magnitude(kSize * kSize) {
    std::vector<double> values;
    for (int n = 0; n < 2 * kSize * kDepth; n++) {
      operands.push_back(T(float(draw())));
      values.push_back(float(operands.back()));
    }
    for (int n = 0; n < kSize * kSize; n++) {
      for (int k = 0; k < kDepth; k++) {
        double term = values[n / kSize * kDepth + k] * values[(kSize + n % kSize) * kDepth + k];
        exact[n] += term;
        magnitude[n] += std::abs(term);
      }
    }
  }

  std::vector<float> run(void (*kernel)(const T*, const T*, float*, Offsets), Offsets offsets = {}) const {
    std::vector<float> sums(exact.size());
    T* in;
    float* out;
    checked(cudaMalloc(&in, operands.size() * sizeof(T)));
    checked(cudaMalloc(&out, sums.size() * sizeof(float)));
    checked(cudaMemcpy(in, operands.data(), operands.size() * sizeof(T), cudaMemcpyHostToDevice));
    checked(cudaMemset(out, 0xFF, sums.size() * sizeof(float)));
    kernel<<<1, kThreads>>>(in, in + kSize * kDepth, out, offsets);
    checked(cudaGetLastError());
    checked(cudaMemcpy(sums.data(), out, sums.size() * sizeof(float), cudaMemcpyDeviceToHost));
    checked(cudaFree(in));
    checked(cudaFree(out));
    return sums;
  }

  bool is_within(const std::vector<float>& sums, double tolerance) const {
    for (size_t n = 0; n < sums.size(); n++) {
      if (!(std::abs(sums[n] - exact[n]) <= tolerance * magnitude[n])) return false;
    }
    return true;
  }
};

template <typename T>
void probe() {
  std::mt19937 random;
  Problem<T> integers([&] { return int(random() % 9) - 4; });
  if (!integers.is_within(integers.run(with_mma<T>), 0)) give_up("mma.sync does not multiply integers exactly");
  bool is_swapped = !integers.is_within(integers.run(with_wgmma<T>, kOffsets), 0);
  Offsets offsets = is_swapped ? kSwapped : kOffsets;
  if (!integers.is_within(integers.run(with_wgmma<T>, offsets), 0)) give_up("wgmma does not multiply integers exactly");

  int compared = 0, different = 0, rounded = 0;
  std::normal_distribution<double> normal;
  for (int exponents : {1, 6, 12}) {  // terms of unlike sizes show how an instruction aligns them
    Problem<T> problem([&] { return std::ldexp(normal(random), int(random() % exponents) - exponents / 2); });
    auto chained = problem.run(with_mma<T>), grouped = problem.run(with_wgmma<T>, offsets);
    if (!problem.is_within(chained, 1e-4) || !problem.is_within(grouped, 1e-4)) give_up("a sum is far from exact");
    if (grouped != problem.run(with_wgmma<T>, offsets)) give_up("wgmma's sums change between runs");
    for (size_t n = 0; n < chained.size(); n++) {
      compared++;
      different += chained[n] != grouped[n];
      rounded += chained[n] != float(problem.exact[n]);
    }
  }
  if (!rounded) give_up("no sum depends on its order");
  printf("{\"verdict\": \"%s\", \"compared\": %d, \"different\": %d, \"rounded\": %d, \"swapped_offsets\": %s}\n",
         different ? "bits differ" : "same bits", compared, different, rounded, is_swapped ? "true" : "false");
}

int main(int count, char** arguments) {
  cudaDeviceProp gpu;
  if (cudaError_t status = cudaGetDeviceProperties(&gpu, 0)) {
    printf("{\"unavailable\": \"CUDA gives %s\"}\n", cudaGetErrorName(status));
  } else if (gpu.major != 9) {
    printf("{\"unavailable\": \"only sm_90 has wgmma\"}\n");
  } else if (count > 1 && !strcmp(arguments[1], "float16")) {
    probe<__half>();
  } else {
    probe<__nv_bfloat16>();
  }
}
