// Functions that the job took from a library's handle with dlsym, which passes over the shim's exports.
#pragma once

namespace fastmon::shim {

class Hook;

struct LookedUp {
  const Hook* hook;
  void* function;  // What the handle gave.
};

// The function that this thread is calling through a stand-in, or null.
const LookedUp* looked_up_call();

bool is_in_shim(const void* address);

}  // namespace fastmon::shim
