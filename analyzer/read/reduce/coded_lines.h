// Carries messages as lines of text through a launcher that merges the output of many senders.
//
// Each line stands alone, behind any label and in any order. mpirun, ssh and kubectl forward bytes, so they
// also break one sender's line with another's. A third of the lines are therefore Reed-Solomon parity, from
// which the broken ones are restored.
#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace fastmon {

inline constexpr std::string_view kCodedLineMarker = "fastmon-reduce ";

using LineShard = std::array<unsigned char, 156>;

struct MessageId {
  uint64_t sender = 0;
  uint32_t number = 0;
};

// Throws std::system_error.
void write_coded_lines(MessageId id, std::string_view message, std::FILE* out);

class CodedLineReader {
 public:
  struct Line {
    MessageId id;
    std::optional<std::string> message;  // If this line completed it.
  };

  // `text` is what follows a marker. Nothing if it is not a sound line.
  std::optional<Line> add(std::string_view text);

 private:
  struct Block {
    std::map<uint32_t, LineShard> shards;  // By their place in the block, until there are enough.
    std::string data;
  };
  struct Message {
    std::map<uint32_t, Block> blocks;
    size_t restored_bytes = 0;
    bool done = false;
  };

  std::map<std::tuple<uint64_t, uint32_t, uint32_t>, Message> messages_;  // By sender, number and size.
};

}  // namespace fastmon
