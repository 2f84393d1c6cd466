# A scale with each experiment, in as few and as short launches as possible.
training:
  vision:
    settings:
      <<: &tiny {ranks: 2, depth: 2, width: 16, heads: 2, patch: 4, batch_size: 8, num_microbatches: 2}
      steps: 6
      checkpoint_every: 3
      dropout: 0.1
    sweep: {method: [store, reverse]}
    together: method
profiling:
  throughput:
    settings: {<<: *tiny, measure: time, steps: 2}
    sweep: {method: [store, reverse]}
    together: method
    alternate: true
actv_err:
  initial:
    settings: {<<: *tiny, ranks: 1}
    sweep: {stream: [exact, bf16]}
    together: stream
