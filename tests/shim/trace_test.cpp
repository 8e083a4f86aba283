#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <sstream>

#include "analyzer/read/fastmon/reader.h"
#include "analyzer/read/input_error.h"
#include "shim/write/trace_encoder.h"

namespace fastmon {
namespace {

struct Read final : EventSink {
  explicit Read(const std::string& text) {
    MemoryStream stream(text);
    read_fastmon_trace(stream, "some.jsonl", *this);
  }

  void begin(const ProcessInfo& begun) override { processes.push_back(begun); }
  void add(Event&& event) override { events.push_back(std::move(event)); }

  template <typename Kind>
  const Kind& first() const {
    for (const Event& event : events) {
      if (const Kind* found = event.as<Kind>()) return *found;
    }
    throw std::out_of_range("no such event");
  }

  // Those after the fixture's own.
  std::string notices() const {
    std::string codes;
    for (const Event& event : events) {
      const auto* notice = event.as<Notice>();
      if (notice != nullptr && notice->code != "gave_way") codes += notice->code + " ";
    }
    return codes;
  }

  std::vector<ProcessInfo> processes;
  std::vector<Event> events;
};

// It has every raw record and field of release 0.1.0, and must never change.
std::string fixture() {
  std::ostringstream text;
  text << std::ifstream(FASTMON_SOURCE_DIR "/tests/shim/raw-records.jsonl").rdbuf();
  return text.str();
}

constexpr size_t kEvents = 17;

std::string with_line(const std::string& line) {
  std::string text = fixture();
  return text.insert(text.find('\n') + 1, line + "\n");
}

std::string refusal_of(const std::string& text) {
  try {
    const Read read(text);
  } catch (const InputError& error) {
    return error.what();
  }
  return {};
}

TEST(TraceFormat, RawRecordsMeanWhatTheyDid) {
  const Read read(fixture());
  ASSERT_EQ(read.events.size(), kEvents);
  EXPECT_EQ(read.processes.at(0).base_ns, 1'790'000'000'000'000'000);
  EXPECT_EQ(read.processes.at(0).rank, 3);
  EXPECT_EQ(read.first<Gemm>().m, 384);
  EXPECT_EQ(read.first<Gemm>().k, 128);
  EXPECT_EQ(read.first<TensorMemory>().reserved_bytes, 2097152);
  EXPECT_EQ(read.first<Communicator>().hash, 0xfedcba9876543210);
  EXPECT_EQ(read.first<Collective>().kind, CollectiveKind::kReduceScatter);
  EXPECT_EQ(read.first<Attention>().alignment, MaskAlignment::kTopLeft);
  EXPECT_EQ(read.first<Operands>().tensors.at(0).access, Access::kWrite);
  EXPECT_EQ(read.first<GpuTime>().start_ns, 250);
  EXPECT_EQ(read.first<GpuTime>().end_ns, 2480);
  EXPECT_EQ(read.first<Synchronize>().end_ns, 6942);
}

TEST(TraceFormat, TheWriterSpellsWhatWasReadAlike) {
  const Read read(fixture());
  shim::TraceEncoder encoder;
  encoder.add_header(read.processes.at(0));
  for (const Event& event : read.events) encoder.add(event);
  encoder.add_trailer(8000);
  const auto from_base = [](std::string_view text) {
    return std::string(text.substr(text.find("base_unix_s")));
  };
  EXPECT_EQ(from_base(encoder.text()), from_base(fixture()));
}

TEST(TraceFormat, PassesOverWhatALaterVersionAdds) {
  const Read read(with_line(R"({"e":"summary","t":[1]})"
                            "\n"
                            R"({"e":"gemm","m":5,"type":"fp2","new":{}})"));
  EXPECT_EQ(read.notices(), "");
  EXPECT_EQ(read.first<Gemm>().m, 5);
  EXPECT_EQ(read.first<Gemm>().type, DataType::kUnknown);
}

TEST(TraceFormat, AnAnnotationIsOpenUntilItsEnd) {
  const Read read(with_line(R"({"e":"annotation","t":3,"dev":-1,"kind":"of_a_later_version"})"
                            "\n"
                            R"({"e":"annotation","t":5,"dev":-1,"kind":"optimizer","name":"SGD"})"
                            "\n"
                            R"({"e":"annotation","t":9,"dev":-1,"kind":"optimizer","ends":true})"));
  ASSERT_EQ(read.events.size(), kEvents + 2);
  const auto fields = [&](size_t index) {
    const auto& span = std::get<Annotation>(read.events[index].what);
    return std::tuple(span.kind, span.end_ns, span.name, span.ends);
  };
  EXPECT_EQ(fields(0), std::tuple(AnnotationKind::kOptimizer, Annotation::kOpen, "SGD", false));
  EXPECT_EQ(fields(1), std::tuple(AnnotationKind::kOptimizer, 9, "", true));
}

TEST(TraceFormat, RefusesWithTheCause) {
  const auto of_version = [](const std::string& version) {
    std::string text = fixture();
    return text.replace(text.find("\"version\":2"), 11, "\"version\":" + version);
  };
  EXPECT_NE(refusal_of(of_version("9")).find("format 9 and this fastmon reads up to 2"), std::string::npos);
  EXPECT_NE(refusal_of(of_version("1")).find("format 1, which only builds from before"), std::string::npos);
  EXPECT_EQ(refusal_of(""), "it is empty");
  EXPECT_NE(refusal_of("{\"step\":1}\n").find("header"), std::string::npos);
}

TEST(TraceFormat, ACutAnywhereKeepsTheWholeLines) {
  const std::string text = fixture();
  for (size_t size = text.find('\n'); size < text.size() - 1; ++size) {
    const Read read(text.substr(0, size));
    const auto whole_lines = static_cast<size_t>(std::ranges::count(text.substr(0, size + 1), '\n'));
    ASSERT_EQ(read.notices(), "cut_off ");
    ASSERT_EQ(read.events.size() - 1, whole_lines - 1);
  }
}

TEST(TraceFormat, ASpoiledTrailerIsDamageAndNoCut) {
  std::string text = fixture();
  EXPECT_EQ(Read(text.insert(text.rfind('}'), ",")).notices(), "damaged_lines ");
}

TEST(TraceFormat, TakesOtherLineEndsAndJoinedFiles) {
  std::string text;
  for (const char letter : fixture() + "\n" + fixture())
    text += letter == '\n' ? "\r\n" : std::string(1, letter);
  const Read read(text);
  EXPECT_EQ(read.processes.size(), 2);
  EXPECT_EQ(read.events.size(), 2 * kEvents);
}

TEST(TraceFormat, CountsDamagedLinesAndDroppedRecords) {
  for (const std::string& line :
       {std::string("{\"e\":\"gem"), std::string(9 << 20, '\0'), std::string(R"({"e":"gemm","m":"5"})"),
        std::string(R"({"e":"gemm","m":4e9,"n":1})"), std::string(R"({"e":"kernel","k":4000000000})"),
        std::string(R"({"e":"gemm","m":4000000000,"n":4000000000,"k":4000000000})"),
        std::string(R"({"e":"operands","lists":0})"), std::string(R"({"e":"gpu","ns":-1})")}) {
    const Read read(with_line(line));
    EXPECT_EQ(read.notices(), "damaged_lines ");
    EXPECT_EQ(read.events.size(), kEvents + 1);
  }
  const Read read(with_line(R"({"e":"dropped","host":5})"
                            "\n"
                            R"({"e":"dropped","host":70,"gpu":8})"));
  EXPECT_NE(read.events.back().as<Notice>()->message.find("70 host records and 8 GPU times"),
            std::string::npos);
}

TEST(TraceFormat, AChangedByteCostsAtMostTwoLines) {
  std::mt19937 random(1);
  const std::string whole = fixture();
  const size_t body = whole.find('\n') + 1;
  for (int round = 0; round < 2000; ++round) {
    std::string text = whole;
    text[body + random() % (text.size() - body)] = static_cast<char>(random());
    ASSERT_GE(Read(text).events.size(), kEvents - 2);
  }
}

}  // namespace
}  // namespace fastmon
