// A doubt about the model's size that `fastmon estimate` can lift, since it sees inside the job.
#pragma once

namespace fastmon {

inline constexpr const char* kUnseenShares =
    "the ranks that are not seen are taken to hold shares of the same size";

}  // namespace fastmon
