// Where the shim stands in the loader's search order, and what a lookup would find without it.
#pragma once

#include <cstdint>

namespace fastmon::shim {

// False if the shim came by dlopen, as the CUDA driver loads it, and so stands in front of nothing.
bool is_preloaded();

// The file name of a library that stands ahead of the shim and begins so, or null.
const char* library_ahead_of_shim(const char* prefix);

// The next two cover the places that dlsym(RTLD_NEXT) from the shim does not search.

// Whether the program or a library ahead of the shim defines the name. With `after`, only those that follow
// the object at that address count.
bool is_defined_ahead_of_shim(const char* name, uintptr_t after = 0);

// Whether the code at `caller` came by dlopen, together with a library that defines the name.
bool is_defined_beside(const char* name, uintptr_t caller);

bool stands_ahead_of_shim(uintptr_t address);

}  // namespace fastmon::shim
