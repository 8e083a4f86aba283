#include "analyzer/cli/doctor/machine.h"

#include <cuda.h>
#include <cupti_callbacks.h>
#include <cupti_version.h>
#include <dlfcn.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <map>
#include <sstream>

#include "analyzer/infer/figures/units.h"
#include "analyzer/infer/figures/utilization.h"
#include "fastmon/cupti_releases.h"
#include "fastmon/cupti_search.h"
#include "fastmon/environment.h"
#include "fastmon/modelled_marker.h"

// NVIDIA's headers turn some names into macros for a newer version, which is the one to look up.
#define FASTMON_QUOTED(name) #name
#define FASTMON_FROM(library, name) reinterpret_cast<decltype(&name)>(dlsym(library, FASTMON_QUOTED(name)))

namespace fastmon {
namespace {

namespace fs = std::filesystem;

constexpr const char* kInjection = "CUDA_INJECTION64_PATH";
constexpr int kOldestDriver = 12040;
constexpr uintmax_t kDefaultBudgetBytes = uintmax_t{256} << 20;

const char* remedy_for(CUresult error) {
  switch (error) {
    case CUDA_ERROR_NO_DEVICE:
      return "Check CUDA_VISIBLE_DEVICES, and that the scheduler or the container gives this shell a GPU.";
    case CUDA_ERROR_STUB_LIBRARY:
      return "Take the toolkit's stubs folder out of LD_LIBRARY_PATH.";
    case CUDA_ERROR_SYSTEM_NOT_READY:
      return "Start nvidia-fabricmanager.";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
    case CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE:
      return "Reboot after a driver update, or take the compat folder out of LD_LIBRARY_PATH.";
    default:
      return "Run nvidia-smi, which fails too if the driver is broken.";
  }
}

// Fills `cards` if the driver starts.
DoctorVerdict check_driver(std::vector<Device>& cards) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr || FASTMON_FROM(driver, cuDeviceTotalMem) == nullptr) {
    return {"Driver", Health::kFault, "no NVIDIA driver was found (libcuda.so.1)",
            "Run this on a GPU node, and start a container with --gpus all. fastmon estimate and fastmon "
            "report need no GPU."};
  }
  if (const CUresult error = FASTMON_FROM(driver, cuInit)(0); error != CUDA_SUCCESS) {
    const char* name = nullptr;
    FASTMON_FROM(driver, cuGetErrorName)(error, &name);
    return {
        "Driver", Health::kFault,
        fmt::format("it does not start: {} ({})", name != nullptr ? name : "error", static_cast<int>(error)),
        remedy_for(error)};
  }
  int version = 0, count = 0;
  FASTMON_FROM(driver, cuDriverGetVersion)(&version);
  FASTMON_FROM(driver, cuDeviceGetCount)(&count);
  for (int index = 0; index < count; ++index) {
    char name[256] = {};
    size_t bytes = 0;
    Device& card = cards.emplace_back();
    FASTMON_FROM(driver, cuDeviceGetName)(name, sizeof name - 1, index);
    FASTMON_FROM(driver, cuDeviceTotalMem)(&bytes, index);
    const auto attribute = FASTMON_FROM(driver, cuDeviceGetAttribute);
    attribute(&card.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, index);
    card.name = name;
    card.memory_bytes = static_cast<int64_t>(bytes);
  }
  const bool stand_in = !cards.empty() && is_modelled_card(cards[0].memory_bytes);
  const std::string found = fmt::format("CUDA {}.{}{}", version / 1000, version % 1000 / 10,
                                        stand_in ? ", on the null GPU, whose times are modelled" : "");
  if (version >= kOldestDriver) return {"Driver", Health::kFine, found};
  return {"Driver", Health::kLimited,
          found + ", which hides kernel arguments: no attention FLOPs or exact size",
          "Update the driver to one for CUDA 12.4 or later."};
}

DoctorVerdict check_peak(const Device& card, int count) {
  const Peaks peaks = peaks_of(card);
  const DataType type = peaks.of(DataType::kBf16) > 0 ? DataType::kBf16 : DataType::kF16;
  const std::string cards = fmt::format("{} × {}", count, card.name);
  const char* remedy = "Give its dense peak to fastmon report, as in --peak-tflops bf16=312.";
  if (peaks.of(type) <= 0) return {"Peak", Health::kLimited, cards + ": none is known, so no MFU", remedy};
  const std::string found = fmt::format("{}, {} TFLOP/s in {}", cards, peaks.of(type), name_of(type));
  if (peaks.certainty == Certainty::kExact) return {"Peak", Health::kFine, found};
  return {"Peak", Health::kLimited, found + "; MFU is an estimate, as " + peaks.reason, remedy};
}

// Without the job's own libraries at hand, those of the first Python on PATH stand for them.
std::vector<std::string> cupti_of_python() {
  std::istringstream folders(environment("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (access((folder + "/python3").c_str(), X_OK) != 0) continue;
    std::vector<std::string> paths;
    for (const std::string& place : cupti_folders_from_pip(folder + "/.."))
      paths.insert(paths.end(), {place + "libcupti.so.13", place + "libcupti.so.12"});
    return paths;
  }
  return {};
}

// Some releases crash in cuptiGetVersion unless a subscription has attached them to the driver.
std::string describe_release(void* library) {
  uint32_t version = 0;
  const auto get_version = FASTMON_FROM(library, cuptiGetVersion);
  if (get_version == nullptr || get_version(&version) != CUPTI_SUCCESS) return "";
  std::string text = "; release " + cupti_release_name(version);
  for (const CuptiFault& fault : kCuptiFaults) {
    if (!fault.affects(version)) continue;
    text += fmt::format(". Before {} it {}: {}", cupti_release_name(fault.fixed_in), fault.symptom,
                        fault.precaution);
  }
  return text;
}

// Subscribes as the shim would, which also shows whether another tool holds CUPTI.
DoctorVerdict check_cupti(std::vector<std::string> candidates, bool has_driver, std::string& rival) {
  const std::string chosen = environment("FASTMON_CUPTI");
  const size_t searched = candidates.size();
  // A single candidate is one that was chosen or is loaded, and the shim would try no other.
  if (searched > 1) std::ranges::copy(cupti_of_python(), std::back_inserter(candidates));
  std::string refusal;
  for (size_t i = 0; i < candidates.size(); ++i) {
    void* library = dlopen(candidates[i].c_str(), RTLD_LAZY);
    const auto subscribe = library != nullptr ? FASTMON_FROM(library, cuptiSubscribe) : nullptr;
    Dl_info file{};
    if (dladdr(reinterpret_cast<void*>(subscribe), &file) == 0) continue;
    const std::string found = fs::path(file.dli_fname).lexically_normal().string() +
                              (i < searched ? "" : ", for jobs of the python3 on PATH");
    if (!has_driver) return {"CUPTI", Health::kFine, found + "; not tried without a driver"};

    CUpti_SubscriberHandle subscriber = nullptr;
    const CUptiResult result = subscribe(
        &subscriber, [](void*, CUpti_CallbackDomain, CUpti_CallbackId, const void*) {}, nullptr);
    const std::string release = result == CUPTI_SUCCESS ? describe_release(library) : "";
    if (result == CUPTI_SUCCESS) FASTMON_FROM(library, cuptiUnsubscribe)(subscriber);
    const bool held = result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    if (held) rival = "another tool";
    if (held || result == CUPTI_SUCCESS) return {"CUPTI", Health::kFine, found + release};
    if (refusal.empty())
      refusal = fmt::format("{} does not work with this driver (error {})", found, static_cast<int>(result));
  }
  if (refusal.empty())
    refusal = chosen.empty() ? "it was not found" : "FASTMON_CUPTI names no CUPTI that loads: " + chosen;
  return {
      "CUPTI", Health::kFault, refusal,
      "If pip installed fastmon, pip install 'fastmon[cu12]' or 'fastmon[cu13]' adds the one for the job's "
      "CUDA. Otherwise set FASTMON_CUPTI to a libcupti.so."};
}

DoctorVerdict check_profilers(const std::string& injected, const std::string& rival, bool tried) {
  if (!injected.empty()) {
    return {"Profilers", Health::kFault,
            fmt::format("{} attaches {} instead of fastmon", kInjection, injected),
            fmt::format("Run outside Nsight or that tool, or unset {}.", kInjection)};
  }
  if (!rival.empty()) {
    return {"Profilers", Health::kFault, rival + " holds CUPTI, which serves one client",
            "Run outside Nsight, cuda-gdb and compute-sanitizer, and check LD_PRELOAD."};
  }
  if (!environment("KINETO_USE_DAEMON").empty()) {
    return {"Profilers", Health::kLimited,
            "with KINETO_USE_DAEMON, PyTorch's profiler may take CUPTI at start",
            "Unset it for the jobs that fastmon should cover."};
  }
  return {"Profilers", Health::kFine, tried ? "no other holds CUPTI" : "no variable attaches another"};
}

DoctorVerdict check_folder(size_t cards) {
  if (environment("FASTMON_DISABLE") == "1")
    return {"Traces", Health::kFault, "FASTMON_DISABLE is 1, so none is written", "Unset it."};
  const std::string chosen = environment("FASTMON_DIR");
  std::error_code error;
  const fs::path folder = fs::absolute(chosen.empty() ? "fastmon-traces" : chosen, error);
  fs::path existing = folder;
  while (!fs::exists(existing, error) && existing.has_relative_path()) existing = existing.parent_path();

  std::string probe = existing / ".fastmon-doctor-XXXXXX";
  const int descriptor = mkstemp(probe.data());
  const bool written = descriptor >= 0 && write(descriptor, "\n", 1) == 1;
  const int cause = errno;
  if (descriptor >= 0) {
    close(descriptor);
    unlink(probe.c_str());
  }
  if (!written) {
    return {"Traces", Health::kFault,
            fmt::format("{} cannot be written: {}", folder.string(), strerror(cause)),
            "Set FASTMON_DIR to a writable folder."};
  }
  const double budget_mb = std::strtod(environment("FASTMON_DISK_BUDGET_MB").c_str(), nullptr);
  const double budget = budget_mb > 0 ? budget_mb * (1 << 20) : static_cast<double>(kDefaultBudgetBytes);
  const auto free = static_cast<int64_t>(fs::space(existing, error).available);
  const std::string found = fmt::format("{}, with {} free", folder.string(), format_bytes(free));
  if (static_cast<double>(free) >= budget * static_cast<double>(std::max<size_t>(cards, 1)))
    return {"Traces", Health::kFine, found};
  return {"Traces", Health::kLimited, found + ", less than this node's ranks may write",
          "Set FASTMON_DIR to a larger disk, or lower FASTMON_DISK_BUDGET_MB."};
}

}  // namespace

std::vector<DoctorVerdict> check_machine(const std::vector<std::string>& libraries) {
  // Where the shim is preloaded into this very process, it would pass for a rival.
  std::string injected = environment(kInjection), rival;
  if (fs::path(injected).filename().string().starts_with("libfastmon")) injected.clear();
  unsetenv(kInjection);

  std::vector<Device> cards;
  std::vector<DoctorVerdict> verdicts{check_driver(cards)};
  const bool has_driver = verdicts[0].health != Health::kFault;
  verdicts.push_back(check_cupti(cupti_candidates(libraries), has_driver, rival));
  verdicts.push_back(check_profilers(injected, rival, has_driver && verdicts[1].health == Health::kFine));

  std::map<std::pair<std::string, int>, std::vector<Device>> kinds;
  for (const Device& card : cards) kinds[{card.name, card.multiprocessors}].push_back(card);
  for (const auto& [kind, alike] : kinds)
    verdicts.push_back(check_peak(alike[0], static_cast<int>(alike.size())));
  verdicts.push_back(check_folder(cards.size()));
  return verdicts;
}

}  // namespace fastmon
