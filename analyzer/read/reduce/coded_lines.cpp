#include "analyzer/read/reduce/coded_lines.h"

#include <isa-l/crc.h>
#include <isa-l/erasure_code.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <climits>
#include <cstring>
#include <system_error>
#include <vector>

#include "analyzer/infer/format/base64.h"

namespace fastmon {
namespace {

// What one line holds. The machines that run CUDA are all little-endian.
struct [[gnu::packed]] LineContent {
  uint64_t sender;
  uint32_t message, message_bytes, line;
  LineShard shard;
  uint32_t checksum;
};

using LineBytes = std::array<char, sizeof(LineContent)>;

constexpr size_t kShardBytes = sizeof(LineShard), kLetters = sizeof(LineContent) / 3 * 4;
constexpr size_t kLineBytes = kCodedLineMarker.size() + kLetters + 1;
static_assert(sizeof(LineContent) % 3 == 0);
// Short, so that a break costs little, and a power of two, so that most forwarders' buffers hold whole lines.
static_assert(kLineBytes == 256);

constexpr size_t kMostDataLines = 32, kMostParityLines = 16, kBlockLines = kMostDataLines + kMostParityLines;
constexpr size_t kBlockBytesOfData = kMostDataLines * kShardBytes;

uint32_t checksum_of(const LineContent& content) {
  return crc32_gzip_refl(0, reinterpret_cast<const unsigned char*>(&content),
                         offsetof(LineContent, checksum));
}

void append_line(LineContent content, std::string& text) {
  content.checksum = checksum_of(content);
  const auto bytes = std::bit_cast<LineBytes>(content);
  text.append(kCodedLineMarker).append(kUrlSafeBase64.encode({bytes.data(), bytes.size()})) += '\n';
}

std::optional<LineContent> parse_line(std::string_view text) {
  LineBytes bytes{};
  if (kUrlSafeBase64.decode(text.substr(0, kLetters)).copy(bytes.data(), bytes.size()) != bytes.size())
    return std::nullopt;
  const auto content = std::bit_cast<LineContent>(bytes);
  return content.checksum == checksum_of(content) ? std::optional(content) : std::nullopt;
}

size_t lines_of_data(size_t bytes) { return (bytes + kShardBytes - 1) / kShardBytes; }
size_t lines_in_all(size_t data) { return data + std::min(kMostParityLines, data + 2); }

// A block's lines, of which any `data` restore it.
struct BlockCode {
  explicit BlockCode(size_t bytes)
      : data(lines_of_data(bytes)), lines(lines_in_all(data)), matrix(lines * data) {
    gf_gen_cauchy1_matrix(matrix.data(), static_cast<int>(lines), static_cast<int>(data));
  }

  unsigned char* row(size_t line) { return &matrix[line * data]; }

  size_t data, lines;
  std::vector<unsigned char> matrix;
};

// Each of `made` is the sum of `known`, weighted by its row of `factors`.
void combine_shards(unsigned char* factors, std::vector<unsigned char*> known,
                    std::vector<unsigned char*> made) {
  constexpr size_t kTableBytes = 32;
  const auto inputs = static_cast<int>(known.size()), outputs = static_cast<int>(made.size());
  std::vector<unsigned char> tables(kTableBytes * known.size() * made.size());
  ec_init_tables(inputs, outputs, factors, tables.data());
  ec_encode_data(kShardBytes, inputs, outputs, tables.data(), known.data(), made.data());
}

std::vector<LineShard> encode_block(std::string_view bytes) {
  BlockCode code(bytes.size());
  std::vector<LineShard> shards(code.lines);
  std::memcpy(shards.data(), bytes.data(), bytes.size());
  std::vector<unsigned char*> data, parity;
  for (size_t line = 0; line < code.lines; ++line)
    (line < code.data ? data : parity).push_back(shards[line].data());
  combine_shards(code.row(code.data), data, parity);
  return shards;
}

// `shards` has as many as the block has lines of data.
std::string decode_block(std::map<uint32_t, LineShard>& shards, size_t bytes) {
  const size_t count = shards.size();
  if (shards.rbegin()->first >= count) {
    BlockCode code(bytes);
    std::vector<unsigned char> rows, inverse(count * count), factors;
    std::vector<unsigned char*> known, lost;
    for (auto& [line, shard] : shards) {
      rows.insert(rows.end(), code.row(line), code.row(line) + count);
      known.push_back(shard.data());
    }
    gf_invert_matrix(rows.data(), inverse.data(), static_cast<int>(count));
    for (uint32_t line = 0; line < count; ++line) {
      if (shards.contains(line)) continue;
      factors.insert(factors.end(), &inverse[line * count], &inverse[line * count] + count);
      lost.push_back(shards[line].data());
    }
    combine_shards(factors.data(), known, lost);
  }
  std::string data(count * kShardBytes, '\0');
  for (uint32_t line = 0; line < count; ++line)
    std::memcpy(&data[line * kShardBytes], shards[line].data(), kShardBytes);
  data.resize(bytes);
  return data;
}

}  // namespace

void write_coded_lines(MessageId id, std::string_view message, std::FILE* out) {
  std::string text;
  // A pipe that several senders share keeps a write of up to PIPE_BUF in one piece.
  const auto flush = [&] {
    if (std::fwrite(text.data(), 1, text.size(), out) != text.size() || std::fflush(out) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot write the output");
    text.clear();
  };
  for (size_t block = 0; block * kBlockBytesOfData < message.size(); ++block) {
    auto line = static_cast<uint32_t>(block * kBlockLines);
    for (const LineShard& shard :
         encode_block(message.substr(block * kBlockBytesOfData, kBlockBytesOfData))) {
      append_line({id.sender, id.number, static_cast<uint32_t>(message.size()), line++, shard}, text);
      if (text.size() + kLineBytes > PIPE_BUF) flush();
    }
  }
  flush();
}

std::optional<CodedLineReader::Line> CodedLineReader::add(std::string_view text) {
  const std::optional<LineContent> content = parse_line(text);
  if (!content) return std::nullopt;
  const auto [sender, number, message_bytes, index, shard, checksum] = *content;
  const auto block_number = static_cast<uint32_t>(index / kBlockLines);
  const auto place = static_cast<uint32_t>(index % kBlockLines);
  if (block_number * kBlockBytesOfData >= message_bytes) return std::nullopt;
  const size_t bytes = std::min(kBlockBytesOfData, message_bytes - block_number * kBlockBytesOfData);
  if (place >= lines_in_all(lines_of_data(bytes))) return std::nullopt;

  Line line{{sender, number}};
  Message& message = messages_[{+sender, +number, +message_bytes}];
  if (message.done) return line;
  Block& block = message.blocks[block_number];
  if (!block.data.empty()) return line;
  block.shards.emplace(place, shard);
  if (block.shards.size() < lines_of_data(bytes)) return line;
  block.data = decode_block(block.shards, bytes);
  block.shards.clear();
  if ((message.restored_bytes += bytes) < message_bytes) return line;
  line.message.emplace();
  for (const auto& [position, whole] : message.blocks) *line.message += whole.data;
  message = {.done = true};
  return line;
}

}  // namespace fastmon
