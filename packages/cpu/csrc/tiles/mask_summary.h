// A pre-pass over the biases and the mask, which finds the blocks that need no work.
//
// transformers passes causality as a tensor: zeros, which need not be added, and finfo.min, which
// need not be computed. So each term (a bias, or the mask) is summarised in cells, each of which
// covers a few queries and one block of keys.
#pragma once

#include "../vectors/memory.h"
#include "query_tile.h"

namespace attnfuse {
namespace {

// A key is "negligible" if its bias is kNegligible or lower, as the -1e4 or finfo.min of a mask is.
// It can be skipped once the query has met a far higher logit (negligible.h). But unlike -inf, such
// a bias does not hide the key: a query that sees nothing else attends to its negligible keys.
constexpr float kNegligible = -1000;

// Ordered so that a range of keys is as visible as its most visible cell.
enum class Visibility : uint8_t { kHidden, kNegligible, kVisible };

class MaskSummary {
 public:
  MaskSummary(const Call& call, const Pool& pool)
      : call_(call),
        terms_(call.bias_count + (call.mask.data != nullptr)),
        blocks_(ceil_div(call.longest_kv, kBlockKeys)),
        grids_(terms_),
        cells_(lay_out_grids()) {
    if (terms_ == 0 || blocks_ == 0) return;
    const Pool::Task task = [](const void* summary, int64_t row, char* scratch) {
      static_cast<const MaskSummary*>(summary)->summarize_row(row,
                                                              reinterpret_cast<float*>(scratch));
    };
    pool.run(pool, grids_[terms_ - 1].end, kStreams * kBlockKeys * sizeof(float), task, this);
  }

  // The biases, and then the mask.
  int terms() const { return terms_; }
  const View& term(int n) const { return n < call_.bias_count ? call_.biases[n] : call_.mask; }

  // Whether the term changes any of these scores.
  bool matters(int n, const QueryTile& tile, KeyRange keys) const {
    return !cell_of(n, tile, keys).neutral;
  }

  Visibility visibility(const QueryTile& tile, KeyRange keys) const {
    Visibility least = keys.empty() ? Visibility::kHidden : Visibility::kVisible;
    // Neither a mask that resets scores nor a bias before it can hide a key.
    const int end = call_.reset_after < 0 ? terms_ : call_.bias_count;
    for (int n = max(call_.reset_after, 0); n < end && least != Visibility::kHidden; ++n) {
      least = min(least, cell_of(n, tile, keys).visibility);
    }
    return least;
  }

  // Upper bounds on the biases over some scores: the lowest, and their sum. A bias that is neither
  // negligible nor neutral there was not read whole, so its bound is infinite.
  struct Ceilings {
    float lowest = kInfinity, sum = 0;
  };
  Ceilings ceilings(const QueryTile& tile, KeyRange keys) const {
    Ceilings all = {kInfinity, call_.reset_after < 0 ? 0 : kInfinity};
    for (int n = max(call_.reset_after, 0); n < call_.bias_count; ++n) {
      const Cell cell = cell_of(n, tile, keys);
      const bool is_negligible = cell.visibility <= Visibility::kNegligible;
      const float ceiling = is_negligible ? cell.ceiling : cell.neutral ? 0 : kInfinity;
      all = {min(all.lowest, ceiling), all.sum + ceiling};
    }
    return all;
  }

 private:
  static constexpr int64_t kCellQueries = 16;

  struct Cell {
    Visibility visibility = Visibility::kHidden;
    bool neutral = true;
    float ceiling = -kInfinity;  // the greatest value, if the cell is negligible

    void include(Cell other) {
      visibility = max(visibility, other.visibility);
      neutral &= other.neutral;
      ceiling = max(ceiling, other.ceiling);
    }
  };

  // A term's rows of cells. An axis that it broadcasts over has size 1.
  struct Grid {
    int64_t begin, end, batch, heads, rows, blocks, first_cell;
  };

  // Returns how many cells there are.
  int64_t lay_out_grids() {
    int64_t rows = 0, cells = 0;
    for (int n = 0; n < terms_; ++n) {
      const int64_t* strides = term(n).strides;
      Grid& grid = grids_[n] = {rows,
                                0,
                                strides[0] ? call_.batch : 1,
                                strides[1] ? call_.q_heads : 1,
                                strides[2] ? ceil_div(call_.max_q_len, kCellQueries) : 1,
                                strides[3] ? blocks_ : 1,
                                cells};
      grid.end = rows += grid.batch * grid.heads * grid.rows;
      cells += (grid.end - grid.begin) * grid.blocks;
    }
    return cells;
  }

  void summarize_row(int64_t index, float* staging) const {
    int n = 0;
    while (index >= grids_[n].end) ++n;
    const Grid& grid = grids_[n];
    const View& view = term(n);
    const int64_t local = index - grid.begin, plane = local / grid.rows;
    const int64_t first = local % grid.rows * kCellQueries;
    const int64_t end = view.strides[2] ? min(first + kCellQueries, call_.max_q_len) : 1;
    const char* const rows = address(view, plane / grid.heads, plane % grid.heads);
    for (int64_t some = first; some < end; some += kStreams) {
      for (int64_t block = 0; block < grid.blocks; ++block) {
        Cell& cell = cells_[grid.first_cell + local * grid.blocks + block];
        // The cell's class is final, so an ordinary bias is hardly read at all.
        if (cell.visibility == Visibility::kVisible && !cell.neutral) continue;
        const KeyRange keys =
            KeyRange{0, view.strides[3] ? call_.longest_kv : 1}.block_at(block * kBlockKeys);
        int64_t count = 0;
        for (int64_t query = some; query < min(some + kStreams, end); ++query) {
          const char* row = rows + query * view.strides[2] + keys.begin * view.strides[3];
          read_row(view, row, keys.size(), staging + count);
          for (count += keys.size(); count % kLanes; ++count) staging[count] = staging[0];
        }
        cell.include(classify(staging, count, view.dtype == DType::kBool));
      }
    }
  }

  static Cell classify(const float* values, int64_t count, bool is_mask) {
    const float neutral = is_mask, hidden = is_mask ? 0 : -kInfinity;
    Ints changes = {}, shows = {}, outweighs = {};
    Floats greatest = splat(-kInfinity);
    for (int64_t n = 0; n < count; n += kLanes) {
      const Floats x = load<Floats>(values + n);
      changes |= x != neutral;
      shows |= x != hidden;
      outweighs |= ~(x <= kNegligible);
      greatest = max(greatest, x);
    }
    if (!any(shows)) return {Visibility::kHidden, false};
    if (any(outweighs)) return {Visibility::kVisible, !any(changes)};
    Cell negligible = {Visibility::kNegligible, false};
    for (int n = 0; n < kLanes; ++n) negligible.ceiling = max(negligible.ceiling, greatest[n]);
    return negligible;
  }

  Cell cell_of(int n, const QueryTile& tile, KeyRange keys) const {
    const Grid& grid = grids_[n];
    const int64_t group = grid.heads > 1 ? call_.group : 1;
    const int64_t first_head = grid.heads > 1 ? tile.head[0][0] / group * group : 0;
    const auto row_of = [&](int lane) {
      return min<int64_t>(QueryTile::at(tile.position, lane) / kCellQueries, grid.rows - 1);
    };
    Cell all;
    for (int64_t head = first_head; head < first_head + group; ++head) {
      const int64_t plane = min(tile.batch, grid.batch - 1) * grid.heads + head;
      for (int64_t row = row_of(0); row <= row_of(tile.count - 1); ++row) {
        const Cell* cells = &cells_[grid.first_cell + (plane * grid.rows + row) * grid.blocks];
        for (int64_t block = keys.begin / kBlockKeys; block * kBlockKeys < keys.end; ++block) {
          all.include(cells[min(block, grid.blocks - 1)]);
        }
      }
    }
    return all;
  }

  const Call& call_;
  const int terms_;
  const int64_t blocks_;
  const Shared<Grid> grids_;
  const Shared<Cell> cells_;
};

}  // namespace
}  // namespace attnfuse
