// The fields of a plain struct, found by the compiler, so that a new field needs no line in any codec.
#pragma once

#include <cstddef>
#include <tuple>
#include <type_traits>

namespace fastmon::pack {

struct AnyField {
  template <typename Field>
  operator Field() const;
};

template <typename Struct, typename... Fields>
consteval size_t count_fields() {
  if constexpr (requires { Struct{Fields{}..., AnyField{}}; }) {
    return count_fields<Struct, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

#define FASTMON_TIE(count, ...)      \
  if constexpr (kCount == (count)) { \
    auto& [__VA_ARGS__] = value;     \
    return std::tie(__VA_ARGS__);    \
  }

// A tuple of references.
template <typename Struct>
auto fields_of(Struct& value) {
  constexpr size_t kCount = count_fields<std::remove_const_t<Struct>>();
  static_assert(kCount <= 32, "Add a line below for a struct with more fields");
  if constexpr (kCount == 0) return std::tuple();
  FASTMON_TIE(1, a)
  FASTMON_TIE(2, a, b)
  FASTMON_TIE(3, a, b, c)
  FASTMON_TIE(4, a, b, c, d)
  FASTMON_TIE(5, a, b, c, d, e)
  FASTMON_TIE(6, a, b, c, d, e, f)
  FASTMON_TIE(7, a, b, c, d, e, f, g)
  FASTMON_TIE(8, a, b, c, d, e, f, g, h)
  FASTMON_TIE(9, a, b, c, d, e, f, g, h, i)
  FASTMON_TIE(10, a, b, c, d, e, f, g, h, i, j)
  FASTMON_TIE(11, a, b, c, d, e, f, g, h, i, j, k)
  FASTMON_TIE(12, a, b, c, d, e, f, g, h, i, j, k, l)
  FASTMON_TIE(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  FASTMON_TIE(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  FASTMON_TIE(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  FASTMON_TIE(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  FASTMON_TIE(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  FASTMON_TIE(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  FASTMON_TIE(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  FASTMON_TIE(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
  FASTMON_TIE(21, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u)
  FASTMON_TIE(22, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v)
  FASTMON_TIE(23, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w)
  FASTMON_TIE(24, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x)
  FASTMON_TIE(25, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y)
  FASTMON_TIE(26, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z)
  FASTMON_TIE(27, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, aa)
  FASTMON_TIE(28, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, aa, ab)
  FASTMON_TIE(29, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, aa, ab, ac)
  FASTMON_TIE(30, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, aa, ab, ac,
              ad)
  FASTMON_TIE(31, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, aa, ab, ac,
              ad, ae)
  FASTMON_TIE(32, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, aa, ab, ac,
              ad, ae, af)
}

#undef FASTMON_TIE

}  // namespace fastmon::pack
