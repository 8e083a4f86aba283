#include "analyzer/read/nsight/reader.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "analyzer/read/imported/recording.h"
#include "analyzer/read/input_error.h"
#include "analyzer/read/nsight/database.h"

namespace fastmon {
namespace {

// A global id holds the host, the process and the thread, the last two in 24 bits each.
constexpr int kIdBits = 24;
constexpr int64_t kIdMask = (int64_t{1} << kIdBits) - 1;

const std::string kGpuColumns = "start, end, globalPid, deviceId, streamId, correlationId";

// SQLite needs a plain file. This one loses its name as soon as it is open.
Database open_unpacked(ByteStream& input) {
  const char* folder = std::getenv("TMPDIR");
  std::string path = std::string(folder && *folder ? folder : P_tmpdir) + "/fastmon-XXXXXX";
  const auto fail = [&] {
    return InputError("it cannot be unpacked to " + path + " (" + std::strerror(errno) +
                      "). Unpack it yourself, or set TMPDIR");
  };
  const std::unique_ptr<FILE, int (*)(FILE*)> file(fdopen(mkstemp(path.data()), "wb"), &std::fclose);
  if (!file) throw fail();
  const std::unique_ptr<const char, int (*)(const char*)> name(path.c_str(), &unlink);
  std::string block(InputFile::kHeadBytes, '\0');
  while (const size_t size = input.read(block.data(), block.size())) {
    if (std::fwrite(block.data(), 1, size, file.get()) != size) throw fail();
  }
  if (std::fflush(file.get()) != 0) throw fail();
  return Database(path);
}

// CUpti_ActivityMemcpyKind.
CopyDirection direction_of(int64_t copy_kind) {
  switch (copy_kind) {
    case 1:
    case 3:
    case 11:
      return CopyDirection::kHostToDevice;
    case 2:
    case 4:
    case 12:
      return CopyDirection::kDeviceToHost;
    case 5:
    case 6:
    case 7:
    case 8:
    case 10:
    case 13:
      return CopyDirection::kDeviceToDevice;
    default:
      return CopyDirection::kUnknown;
  }
}

class NsightImporter {
 public:
  NsightImporter(Database database, const std::string& path) : database_(std::move(database)) {
    process_ = {.source = Source::kNsight, .path = path};
  }

  void read(EventSink& sink) {
    const bool is_export =
        database_.select("id, value", "StringIds", [&](Columns row) { strings_[row[0]] = row.text(1); });
    read_session();
    read_gpu_records();
    if (processes_.empty()) {
      if (database_.damaged())
        throw InputError("it is cut off or damaged before its first GPU event. Export it again");
      throw InputError(is_export ? "it has no GPU events. Record with: nsys profile --trace=cuda,nvtx"
                                 : "it is an SQLite database, but no export of Nsight Systems");
    }
    read_devices();
    read_calls();
    read_ranges();
    read_allocations();
    for (auto& [id, recording] : processes_) {
      explain(recording);
      replay(std::move(recording), sink);
    }
  }

 private:
  std::string_view string(int64_t id) const {
    const auto found = strings_.find(id);
    return found == strings_.end() ? std::string_view() : found->second;
  }

  // Null for a process without GPU work, such as a launcher.
  Recording* process_of(int64_t global_id) {
    const auto found = processes_.find(global_id >> kIdBits);
    return found == processes_.end() ? nullptr : &found->second;
  }

  void read_session() {
    database_.select("utcEpochNs", "TARGET_INFO_SESSION_START_TIME", [&](Columns row) {
      if (Interval{row[0], row[0]}.plausible()) process_.base_ns = row[0];
    });
    database_.select("name, value", "TARGET_INFO_SYSTEM_ENV", [&](Columns row) {
      if (row.text(0) == "Hostname") process_.host = row.text(1);
    });
  }

  // `describe` fills in what `columns`, which follow kGpuColumns, say.
  void read_gpu_table(const std::string& table, const std::string& columns, const auto& describe) {
    database_.select(kGpuColumns + columns, "CUPTI_ACTIVITY_KIND_" + table, [&](Columns row) {
      GpuRecord record{{row[0], row[1]}, 0, static_cast<uint32_t>(row[5]), static_cast<uint32_t>(row[4])};
      if (!record.plausible() || !is_device(row[3])) return;
      record.device = static_cast<int16_t>(row[3]);
      const auto [entry, is_new] = processes_.try_emplace(row[2] >> kIdBits);
      if (is_new) {
        entry->second.process = process_;
        entry->second.process.pid = entry->first & kIdMask;
      }
      describe(row, record, entry->second);
      entry->second.gpu.push_back(record);
    });
  }

  void read_gpu_records() {
    read_gpu_table("KERNEL", ", demangledName, gridX, gridY, gridZ",
                   [&](Columns row, GpuRecord& record, Recording& to) {
                     record.kernel = to.kernel_named(string(row[6]));
                     record.size = count_elements({row[7], row[8], row[9]}).value_or(0);
                   });
    read_gpu_table("MEMCPY", ", bytes, copyKind", [](Columns row, GpuRecord& record, Recording&) {
      record.kind = LaunchKind::kCopy;
      record.size = is_byte_count(row[6]) ? row[6] : 0;
      record.direction = direction_of(row[7]);
    });
    read_gpu_table("MEMSET", ", bytes", [](Columns row, GpuRecord& record, Recording&) {
      record.kind = LaunchKind::kMemset;
      record.size = is_byte_count(row[6]) ? row[6] : 0;
    });
    read_gpu_table("GRAPH_TRACE", ", graphId", [&](Columns row, GpuRecord& record, Recording& to) {
      record.kernel = to.kernel_named("CUDA graph " + std::to_string(row[6]));
      has_whole_graphs_ = true;
    });
  }

  void read_devices() {
    std::map<int64_t, Device> cards;
    database_.select("id, name, computeMajor, computeMinor, smCount, totalMemory", "TARGET_INFO_GPU",
                     [&](Columns row) {
                       cards[row[0]] = {std::string(row.text(1)), "",
                                        static_cast<int>(row[2]), static_cast<int>(row[3]),
                                        static_cast<int>(row[4]), row[5]};
                     });
    for (auto& [id, recording] : processes_) {
      for (const auto& [index, card] : cards) {
        if (is_device(index)) recording.devices[static_cast<int>(index)] = card;
      }
    }
  }

  void read_calls() {
    std::unordered_map<int64_t, CallKind> kinds;
    database_.select("start, end, globalTid, correlationId, nameId", "CUPTI_ACTIVITY_KIND_RUNTIME",
                     [&](Columns row) {
                       const auto [kind, is_new] = kinds.try_emplace(row[4]);
                       if (is_new) kind->second = call_kind(string(row[4]));
                       const ApiCall call{{row[0], row[1]},
                                          static_cast<uint32_t>(row[2] & kIdMask),
                                          static_cast<uint32_t>(row[3]),
                                          0,
                                          kind->second};
                       Recording* recording = process_of(row[2]);
                       if (recording && call.plausible()) recording->add_call(call);
                     });
  }

  // PyTorch's ranges read "aten::mm, seq = 7, op_id = 9, sizes = [[2, 3], [3, 4]]", without data types.
  void read_ranges() {
    constexpr std::string_view kSizes = ", sizes = ";
    database_.select("start, end, globalTid, text, textId", "NVTX_EVENTS", [&](Columns row) {
      const std::string_view text = row.text(3).empty() ? string(row[4]) : row.text(3);
      const std::string_view name = text.substr(0, text.find(", "));
      const Interval time{row[0], row[1]};
      Recording* recording = process_of(row[2]);
      if (!recording || !time.plausible() || !op_matters(name)) return;

      std::string_view shapes;
      if (const size_t at = text.find(kSizes); at != text.npos) {
        shapes = text.substr(at + kSizes.size());
        shapes = shapes.substr(0, shapes.find(", input_op_ids"));
        has_shapes_ = true;
      }
      const OpId op = recording->op_for(hash_text(shapes, hash_text(name)),
                                        [&] { return decode_op(name, {parse_shapes(shapes)}); });
      const bool differentiable = text.find(", seq = ") != text.npos;
      if (op != 0)
        recording->spans.push_back({time, static_cast<uint32_t>(row[2] & kIdMask), op, 0, differentiable});
    });
  }

  void read_allocations() {
    constexpr int64_t kDeviceMemory = 2, kAllocation = 0;
    const std::string columns = "start, globalPid, deviceId, address, bytes, memKind, memoryOperationType";
    database_.select(columns, "CUDA_GPU_MEMORY_USAGE_EVENTS", [&](Columns row) {
      Recording* recording = process_of(row[1]);
      if (!recording || row[5] != kDeviceMemory || !is_device(row[2]) || !is_byte_count(row[4]) ||
          !Interval{row[0], row[0]}.plausible()) {
        return;
      }
      recording->memory.push_back({row[0],
                                   {static_cast<Address>(row[3]), row[6] == kAllocation ? row[4] : -row[4]},
                                   0,
                                   static_cast<int16_t>(row[2]),
                                   MemoryRecord::Kind::kDriver});
    });
  }

  void explain(Recording& recording) const {
    auto& notices = recording.notices;
    if (database_.damaged()) {
      notices.push_back({"cut_off", "The export is cut off or damaged, so this report is partial."});
    }
    if (has_whole_graphs_) {
      notices.push_back({"whole_graphs",
                         "CUDA graphs were timed whole, so their kernels are unknown. Record with "
                         "nsys profile --cuda-graph-trace=node."});
    }
    if (!has_shapes_) {
      notices.push_back({"no_shapes",
                         "The trace has no tensor shapes, so it gives no FLOPs or MFU. Record inside "
                         "torch.autograd.profiler.emit_nvtx(record_shapes=True)."});
    }
  }

  Database database_;
  ProcessInfo process_;  // What all processes share.
  std::unordered_map<int64_t, std::string> strings_;
  std::map<int64_t, Recording> processes_;
  bool has_shapes_ = false, has_whole_graphs_ = false;
};

}  // namespace

void read_nsight_export(InputFile& input, const std::string& path, EventSink& sink, bool on_disk) {
  NsightImporter(input.compressed() || !on_disk ? open_unpacked(input) : Database(path), path).read(sink);
}

}  // namespace fastmon
