#include "analyzer/guard/trackers.h"

#include <cstdlib>
#include <utility>

namespace fastmon {

void switch_trackers_off(const std::string& scratch) {
  const std::pair<const char*, std::string> settings[] = {
      {"WANDB_MODE", "disabled"},
      {"WANDB_DIR", scratch},
      {"COMET_AUTO_LOG_DISABLE", "1"},
      {"COMET_START_ONLINE", "0"},
      {"COMET_OFFLINE_DIRECTORY", scratch + "/comet"},
      {"NEPTUNE_MODE", "debug"},
      {"CLEARML_OFFLINE_MODE", "1"},
      {"CLEARML_CACHE_DIR", scratch + "/clearml"},
      {"SWANLAB_MODE", "disabled"},
      {"MLFLOW_TRACKING_URI", "sqlite:///" + scratch + "/mlflow.db"},
      {"DISABLE_MLFLOW_INTEGRATION", "TRUE"},
      {"DISABLE_KUBEFLOW_INTEGRATION", "TRUE"},
      {"TRACKIO_DIR", scratch + "/trackio"},
      {"HF_HUB_DISABLE_TELEMETRY", "1"},
  };
  for (const auto& [name, value] : settings) setenv(name, value.c_str(), 1);
  // These name things on the user's own server.
  for (const char* name : {"MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "TRACKIO_SPACE_ID"}) unsetenv(name);
}

}  // namespace fastmon
