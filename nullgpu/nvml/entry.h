// NVML with its older entry points too, which frameworks still look up by name.
#pragma once

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
