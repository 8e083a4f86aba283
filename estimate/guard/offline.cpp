#include "estimate/guard/offline.h"

#include <cstdlib>
#include <utility>

namespace fastmon {

void switch_trackers_off() {
  constexpr std::pair<const char*, const char*> kSettings[] = {
      {"WANDB_MODE", "disabled"},
      {"COMET_START_ONLINE", "0"},
      {"NEPTUNE_MODE", "debug"},
      {"CLEARML_OFFLINE_MODE", "1"},
      {"SWANLAB_MODE", "disabled"},
      {"DISABLE_MLFLOW_INTEGRATION", "TRUE"},
      {"DISABLE_KUBEFLOW_INTEGRATION", "TRUE"},
  };
  for (const auto& [name, value] : kSettings) setenv(name, value, 1);
  // Without these, MLflow and Trackio write to local files.
  for (const char* name :
       {"MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "TRACKIO_SPACE_ID"})
    unsetenv(name);
}

void use_cached_downloads() { setenv("HF_HUB_OFFLINE", "1", 1); }

}  // namespace fastmon
