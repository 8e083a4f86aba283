// The shim as NCCL's profiler plugin, which is how it sees the collectives of a statically linked NCCL.
#pragma once

namespace fastmon::shim {

// Names the shim in NCCL_PROFILER_PLUGIN, unless that would displace another plugin or is of no use.
void offer_nccl_plugin(const char* own_path);

// The job calls NCCL through the wrappers, so the plugin stays silent.
void note_wrapped_nccl();

}  // namespace fastmon::shim
