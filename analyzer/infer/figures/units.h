// Quantities as people read them, whatever the locale. Standard library only: the shim links it too.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace fastmon {

std::string format_significant(double value);  // Three digits: "4.60", "41.3", "989".
std::string format_count(int64_t count);       // "950", "124M", "1.24B".
std::string format_parameters(int64_t count);  // "124M (124439808 params)".
std::string format_grouped(int64_t count);     // "9,942".
std::string format_bytes(int64_t bytes);       // "512 B", "4.60 GiB".
std::string format_duration(double seconds);   // "85.0 us", "412 ms", "3.20 s", "4m 07s", "2h 05m".
std::string format_percent(double fraction);   // "41.3%"; "0.04%" where one decimal would show none.
std::string format_plural(int64_t count, std::string_view noun);  // "1 step", "1,200 steps".

// "0-3, 7" from ascending numbers; what follows the first `most_ranges` becomes "…".
std::string format_ranges(std::span<const int> numbers, size_t most_ranges = 4);

// "rank 3", "ranks 0-3, 7".
std::string format_ranks(std::span<const int> ranks);

}  // namespace fastmon
