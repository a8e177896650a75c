// The passes over one row of logits that sampling needs. None sorts the row, and scratch buffers are reused.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/reflection/registry.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

namespace shardserve {
namespace {

namespace ffi = tvm::ffi;

using Row = std::span<float>;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

constexpr size_t kLanes = 4;
constexpr size_t kBlock = 64;  // weights are summed as floats within a block, and as doubles across blocks
constexpr float kNever = -INFINITY;

thread_local std::vector<float> weights, candidates;

template <typename Item>
std::span<Item> Items(ffi::TensorView tensor) {
  TVM_FFI_CHECK(tensor.IsContiguous() && tensor.dtype().bits == 8 * sizeof(Item), TypeError) << "not a plain row";
  char* first = static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset();
  return {reinterpret_cast<Item*>(first), size_t(tensor.numel())};
}

// For x <= 0. It is exactly 1 at 0, and 0 where a float would underflow.
Floats Exp(Floats x) {
  constexpr float kLeast = -87, kRounder = 0x1.8p23f;
  const Floats bounded = x > kLeast ? x : kLeast;
  const Floats twos = (bounded * float(M_LOG2E) + kRounder) - kRounder;
  const Floats rest = (bounded - twos * 0.693359375f) + twos * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = rest * (1.f / 720) + 1.f / 120;
  series = (((series * rest + 1.f / 24) * rest + 1.f / 6) * rest + 0.5f) * rest * rest + rest + 1.f;
  return x > kLeast ? series * Floats((__builtin_convertvector(twos, Ints) + 127) << 23) : 0.f;
}

Floats Load(const float* from) {
  Floats lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

double BlockSum(const float* block) {
  Floats sum = {};
  for (size_t at = 0; at < kBlock; at += kLanes) sum += Load(block + at);
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

double TotalWeight() {
  double total = 0;
  for (size_t at = 0; at < weights.size(); at += kBlock) total += BlockSum(&weights[at]);
  return total;
}

// Fills `weights`, padded to whole blocks. The peak gets 1, and a logit more than `reach` below it gets 0.
void Weigh(Row logits, float peak, float temperature, float reach) {
  weights.resize((logits.size() + kBlock - 1) / kBlock * kBlock);
  std::fill(std::copy(logits.begin(), logits.end(), weights.begin()), weights.end(), kNever);
  for (float *at = weights.data(), *end = at + weights.size(); at < end; at += kLanes) {
    const Floats below = Load(at) - peak;
    const Floats weight = below >= -reach ? Exp(below / temperature) : 0.f;
    std::memcpy(at, &weight, sizeof weight);
  }
}

void DropLighterThan(float floor) {
  for (float& weight : weights) weight = weight >= floor ? weight : 0;
}

// Collects the logits that could still be among the k largest, and trims them to k whenever there are too many.
float KthLargest(Row logits, size_t k) {
  float least = kNever;
  auto cut_back = [&] {
    std::nth_element(candidates.begin(), candidates.begin() + k - 1, candidates.end(), std::greater());
    candidates.resize(k);
    least = candidates.back();
  };
  candidates.assign(logits.begin(), logits.begin() + k);
  for (float logit : logits.subspan(k)) {
    if (logit <= least) continue;
    candidates.push_back(logit);
    if (candidates.size() >= 2 * k + kBlock) cut_back();
  }
  cut_back();
  return least;
}

// The least weight among the likeliest tokens that together hold `top_p` of the total, found by quickselect.
float NucleusFloor(double top_p) {
  const double total = TotalWeight();
  // Tokens this light add up to less than what is cut off.
  const float light = (1 - top_p) * total / weights.size() / 2;
  candidates.clear();
  std::copy_if(weights.begin(), weights.end(), std::back_inserter(candidates), [=](float w) { return w > light; });
  auto first = candidates.begin(), last = candidates.end();
  for (double wanted = top_p * total; last - first > 1;) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, std::greater());
    const double heavier = std::accumulate(first, middle, 0.0);
    if (heavier >= wanted) {
      last = middle;
    } else {
      wanted -= heavier;
      first = middle;
    }
  }
  return *first;
}

// With items laid end to end: the item at `distance`, which becomes the offset in it. It is never one of length 0.
template <typename Length>
size_t Walk(size_t count, double& distance, Length length) {
  size_t chosen = 0;
  double left = distance;
  for (size_t item = 0; item < count && left >= 0; ++item) {
    const double size = length(item);
    if (size > 0) chosen = item, distance = left;
    left -= size;
  }
  return chosen;
}

int64_t DrawToken(ffi::TensorView row, float peak, float temperature, int64_t top_k, double top_p, float min_p,
                  double uniform) {
  const Row logits = Items<float>(row);
  const bool has_top_k = top_k > 0 && top_k < std::ssize(logits);
  Weigh(logits, peak, temperature, has_top_k ? peak - KthLargest(logits, top_k) : INFINITY);
  if (min_p > 0) DropLighterThan(min_p);
  if (top_p < 1) DropLighterThan(NucleusFloor(top_p));
  double distance = uniform * TotalWeight();
  const size_t block = Walk(weights.size() / kBlock, distance, [](size_t n) { return BlockSum(&weights[n * kBlock]); });
  return block * kBlock + Walk(kBlock, distance, [=](size_t n) { return weights[block * kBlock + n]; });
}

// log(sum(exp(logit - peak))), so that a logprob is logit - peak - LogTotal.
double LogTotal(ffi::TensorView row, float peak) {
  Weigh(Items<float>(row), peak, 1, INFINITY);
  return float(std::log(TotalWeight()));  // a double's last bit depends on the host's libm
}

// On a tie, the lower id comes first.
ffi::Array<int64_t> LikeliestTokens(ffi::TensorView row, int64_t count) {
  const Row logits = Items<float>(row);
  count = std::min<int64_t>(count, logits.size());
  if (count == 0) return {};
  const float least = KthLargest(logits, count);
  int64_t ties = std::count(candidates.begin(), candidates.end(), least);
  std::vector<int64_t> tokens;
  for (int64_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] >= least && (logits[token] > least || ties-- > 0)) tokens.push_back(token);
  }
  std::stable_sort(tokens.begin(), tokens.end(), [=](int64_t a, int64_t b) { return logits[a] > logits[b]; });
  return {tokens.begin(), tokens.end()};
}

// `mask` has one bit for each token.
void KeepAllowed(ffi::TensorView row, ffi::TensorView mask) {
  const Row logits = Items<float>(row);
  const std::span<uint8_t> allowed = Items<uint8_t>(mask);
  TVM_FFI_CHECK(8 * allowed.size() >= logits.size(), ValueError) << "the mask is shorter than the row";
  for (size_t token = 0; token < logits.size(); ++token) {
    if (!(allowed[token / 8] >> token % 8 & 1)) logits[token] = kNever;
  }
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("shardserve.sampler_digest", [] { return ffi::String(SAMPLER_DIGEST); })
      .def("shardserve.draw_token", DrawToken)
      .def("shardserve.log_total", LogTotal)
      .def("shardserve.likeliest_tokens", LikeliestTokens)
      .def("shardserve.keep_allowed", KeepAllowed);
}

}  // namespace shardserve
