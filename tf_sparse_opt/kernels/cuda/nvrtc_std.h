// NVRTC has no standard library. This stands in for each header of it that math/ includes.
#pragma once

using int32_t = int;
using int64_t = long long;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;

#define INFINITY __int_as_float(0x7f800000)

namespace std {

using ::fabs;
using ::floor;
using ::max;
using ::min;
using ::pow;
using ::sqrt;

// NVRTC's own would load byte by byte. Each copy in math/ is of one whole object.
template <class To, class From>
void memcpy(To* to, const From* from, size_t) {
  From parts[sizeof(To) / sizeof(From)];
#pragma unroll
  for (int i = 0; i < sizeof(To) / sizeof(From); ++i) parts[i] = from[i];
  ::memcpy(to, parts, sizeof(To));
}

template <class...>
using void_t = void;
template <class T>
constexpr bool is_trivially_copyable_v = __is_trivially_copyable(T);

}  // namespace std
