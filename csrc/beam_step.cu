// One step of beam search, in two launches: each beam's best continuations, then each sentence's.
//
// A candidate is one 64-bit key, its score above its inverted index. Keys never tie and order as the results must,
// so selection is just taking maxima, and no result depends on how the work was split.
#include "common.cuh"

namespace fusedformer {
namespace {

constexpr uint32_t kSignBit = 0x80000000u;
constexpr uint32_t kNanBits = 0x7fc00000u;
constexpr uint64_t kNoKey = 0;                    // below every candidate's
constexpr uint64_t kAboveAllKeys = ~uint64_t(0);  // NaN's too, since `kNanBits` has zeros
constexpr int kTokensPerThread = 16;
constexpr int kLoadsInFlight = 8;
constexpr int kMergeThreads = 128;

__device__ __forceinline__ uint64_t make_key(float score, uint32_t index) {
  // NaN, whatever its sign, ranks first. Adding 0 turns -0 into +0.
  const uint32_t bits = score != score ? kNanBits : __float_as_uint(score + 0.0f);
  return uint64_t(bits & kSignBit ? ~bits : bits | kSignBit) << 32 | ~index;
}

__device__ __forceinline__ float score_of(uint64_t key) {
  const uint32_t bits = key >> 32;
  return __uint_as_float(bits & kSignBit ? bits & ~kSignBit : ~bits);
}

__device__ __forceinline__ uint32_t index_of(uint64_t key) { return ~uint32_t(key); }

// One block per beam: writes the keys of its `per_beam` best tokens, best first.
template <class T>
__global__ void __launch_bounds__(kMaxThreads) beam_shortlist_kernel(BeamStepArgs args) {
  const int sentence = blockIdx.x / args.beams, beam = blockIdx.x % args.beams, threads = blockDim.x;
  const T* logits = static_cast<const T*>(args.logits) + sentence * args.sentence_stride + beam * args.beam_stride;

  OnlineSoftmax softmax;
  for (int first = threadIdx.x; first < args.vocabulary; first += kLoadsInFlight * threads) {
    float batch[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; i++) {
      const int token = first + i * threads;
      batch[i] = token < args.vocabulary ? float(logits[token]) : -kInfinity;
    }
    softmax.add(batch);
  }
  softmax.combine_across_block();
  const float log_sum = logf(softmax.sum), beam_score = args.beam_scores[blockIdx.x];

  // A thread holds the best two of its tokens that are not yet taken, so it seldom reads them again.
  uint64_t best, second;
  const auto scan_below = [&](uint64_t limit) {
    best = second = kNoKey;
#pragma unroll kLoadsInFlight
    for (int token = threadIdx.x; token < args.vocabulary; token += threads) {
      const float score = float(logits[token]) - softmax.max - log_sum + beam_score;
      const bool banned = args.banned && args.banned[token];
      const uint64_t key = make_key(banned ? -kInfinity : score, beam * args.vocabulary + token);
      if (key < limit && key > second) {
        second = key > best ? best : key;
        best = key > best ? key : best;
      }
    }
  };
  scan_below(kAboveAllKeys);

  uint64_t* shortlist = args.shortlists + int64_t(blockIdx.x) * args.per_beam;
  for (int rank = 0; rank < args.per_beam; rank++) {
    const uint64_t winner = block_reduce(best, kNoKey, [](uint64_t a, uint64_t b) { return a > b ? a : b; });
    if (winner != best) continue;
    shortlist[rank] = winner;
    best = second;
    second = kNoKey;
    if (best == kNoKey) scan_below(winner);
  }
}

// One block per sentence. A candidate's place is the number of keys above it, found by bisecting each shortlist.
__global__ void __launch_bounds__(kMergeThreads) beam_merge_kernel(BeamStepArgs args) {
  const int candidates = args.beams * args.per_beam;
  const uint64_t* keys = args.shortlists + int64_t(blockIdx.x) * candidates;
  for (int candidate = threadIdx.x; candidate < candidates; candidate += kMergeThreads) {
    const uint64_t key = keys[candidate];
    int place = 0;
    for (int start = 0; start < candidates && place < args.k; start += args.per_beam) {
      int above = 0;
      for (int end = args.per_beam; above < end;) {
        const int middle = (above + end) / 2;
        if (keys[start + middle] > key) above = middle + 1;
        else end = middle;
      }
      place += above;
    }
    if (place >= args.k) continue;
    const int64_t slot = int64_t(blockIdx.x) * args.k + place;
    args.scores[slot] = score_of(key);
    args.beam_indices[slot] = index_of(key) / args.vocabulary;
    args.tokens[slot] = index_of(key) % args.vocabulary;
  }
}

}  // namespace

void beam_step(const BeamStepArgs& args, Stream stream) {
  if (args.sentences == 0) return;
  const int threads = threads_for(args.vocabulary, kTokensPerThread, kMaxThreads);
  dispatch(args.dtype, [&]<class T>(T) {
    launch("beam_shortlist", beam_shortlist_kernel<T>, grid_for(args.sentences * args.beams), threads, 0, stream, args);
  });
  launch("beam_merge", beam_merge_kernel, grid_for(args.sentences), kMergeThreads, 0, stream, args);
}

}  // namespace fusedformer
