// The run's attempts and wall time as JSON.
#pragma once

#include "analyzer/render/json/values.h"

namespace fastmon {

Json attempt_json(const Attempt& attempt);
Json wall_time_json(const WallTime& time);

}  // namespace fastmon
