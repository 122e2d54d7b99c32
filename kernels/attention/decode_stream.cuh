// One warp's keys and values on their way through shared memory.
#pragma once

#include "cache.cuh"

// A ring of three stages holds the keys and the values of the warp's tiles in turn. No other warp
// writes it, so only warps that read each other's need a barrier while they stream.
template <class Tile, u32 kKeys>
class TileStream {
 public:
  static constexpr u32 kBytes = 3 * Tile::kBytes;

  // Looks up the pages of the tiles at `first`, `first + stride` and so on, up to `end`. Keys outside
  // `stored` read as zeros.
  MIR_DEVICE TileStream(const CachedHead& cached, u32 ring, Span stored, u32 first, u32 stride, u32 end)
      : cached_(cached), stored_(stored), stride_(stride), end_(end) {
    for (u32 i = 0; i < 3; ++i) stages_[i] = {ring + i * Tile::kBytes};
    next_ = cached.look_up(first + lane_id() % kKeys, stored), later_ = look_up_after(next_);
  }

  // Fills the ring.
  MIR_DEVICE void start(u32 first) {
    advance();
    fetch(stages_[0], Vectors::keys(cached_.cache), first);
    fetch(stages_[1], Vectors::values(cached_.cache), first);
    advance();
    fetch(stages_[2], Vectors::keys(cached_.cache), first + stride_);
  }

  // Waits for the next keys or values.
  MIR_DEVICE Tile front() const {
    wait_for_copies<2>();
    __syncwarp();
    return stages_[0];
  }

  // The keys of the tile at `tile` are used, and the next tile's values take their place.
  MIR_DEVICE void pop_keys(u32 tile) { refill(Vectors::values(cached_.cache), tile + stride_); }

  // Its values are used, and the keys of the tile after next take their place.
  MIR_DEVICE void pop_values(u32 tile) {
    advance();
    refill(Vectors::keys(cached_.cache), tile + 2 * stride_);
  }

 private:
  MIR_DEVICE Lookup look_up_after(const Lookup& lookup) const {
    return cached_.look_up(lookup.position + stride_, stored_);
  }

  // Page numbers are read two tiles ahead, so that no copy waits for one.
  MIR_DEVICE void advance() { slots_ = cached_.slot(next_), next_ = later_, later_ = look_up_after(later_); }

  MIR_DEVICE void fetch(Tile stage, Vectors vectors, u32 tile) const {
    auto copy = [](Source source, u32 target, u32) { source.copy_once_to(target); };
    if (tile < end_) stage.template for_each_chunk<kKeys, 16>(0, vectors.rows(slots_), copy);
    commit_copies();
  }

  MIR_DEVICE void refill(Vectors vectors, u32 tile) {
    const Tile used = stages_[0];
    stages_[0] = stages_[1], stages_[1] = stages_[2], stages_[2] = used;
    __syncwarp();
    fetch(used, vectors, tile);
  }

  const CachedHead& cached_;
  Tile stages_[3];
  Span stored_;
  u32 stride_, end_, slots_;
  Lookup next_, later_;
};
