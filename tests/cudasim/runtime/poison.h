// What memory holds before it is written: NaN in every float type, and -1 in every integer one.
#pragma once
#include <cstring>

namespace cudasim {

constexpr char kPoison = '\xFF';
constexpr size_t kPageBytes = 4096;

inline size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

inline void poison(char* start, char* end) { memset(start, kPoison, end - start); }

inline bool is_poison(const char* start, const char* end) {
  return start == end || (*start == kPoison && !memcmp(start, start + 1, end - start - 1));
}

}  // namespace cudasim
